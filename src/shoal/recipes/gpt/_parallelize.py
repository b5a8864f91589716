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
    widening = ("up", "gate") if model.style == "llama" else ("up",)
    # Experts know how to split themselves.
    for layer in range(model.dense_layers if model.experts else model.layers):
        plan |= {f"blocks.{layer}.mlp.{name}": Columns() for name in widening}
        plan[f"blocks.{layer}.mlp.down"] = Rows()
    return plan
