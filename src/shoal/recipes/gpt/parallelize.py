"""How the model splits on `tp` and `pp`."""

from typing import Any

from shoal.parallel import Columns, Rows, SplitPlan, Stage
from shoal.recipes.gpt.config import ModelConfig


def split_plan(model: ModelConfig) -> SplitPlan:
    plan: dict[str, Any] = {
        "embedding": (Rows(), Stage(0)),
        "blocks.*": Stage(),
        **{f"**.attention.{name}": Columns() for name in ("query", "key", "value")},
        "**.attention.out": Rows(),
        "head": (Columns(gather=True), Stage(-1)),
    }
    widening = ("up", "gate") if model.style == "llama" else ("up",)
    # Experts know how to split themselves.
    for block in [f"blocks.{n}" for n in range(model.dense_layers)] if model.experts else ["**"]:
        plan |= {f"{block}.mlp.{name}": Columns() for name in widening}
        plan[f"{block}.mlp.down"] = Rows()
    if model.mtp_depth:
        plan |= {"embedding": Rows(), "ahead": Stage(-1)}  # The last stage embeds tokens too.
    return plan
