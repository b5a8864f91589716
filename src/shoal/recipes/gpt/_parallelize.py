"""How the model splits on `tp` and `pp`."""

from typing import Any

from shoal.parallel import Columns, Rows, SplitPlan, Stage
from shoal.recipes.gpt._config import ModelConfig


def split_plan(model: ModelConfig) -> SplitPlan:
    plan: dict[str, Any] = {
        "embedding": (Rows(), Stage(0)),
        "blocks.*": Stage(),
        **{f"blocks.*.attention.{name}": Columns() for name in ("query", "key", "value")},
        "blocks.*.attention.out": Rows(),
        "head": (Columns(gather=True), Stage(-1)),
    }
    if not model.experts:  # Experts know how to split themselves.
        widening = ("up", "gate") if model.style == "llama" else ("up",)
        plan |= {f"blocks.*.mlp.{name}": Columns() for name in widening}
        plan["blocks.*.mlp.down"] = Rows()
    return plan
