"""How the model splits on `tp` and `pp`."""

from shoal.parallel import Columns, Rows, SplitPlan, Stage

_WIDENING = ("attention.query", "attention.key", "attention.value", "up")

ENCODER: SplitPlan = {
    "embedding": Rows(),
    "blocks.*": Stage(),
    **{f"blocks.*.{name}": Columns() for name in _WIDENING},
    **{f"blocks.*.{name}": Rows() for name in ("attention.out", "down")},
}
PRETRAINING: SplitPlan = {**ENCODER, "head": Columns(gather=True)}
