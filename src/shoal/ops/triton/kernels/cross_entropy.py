"""A row of logits has its target among its classes, or else on another rank or nowhere."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["rows"])
def summarize(
    logits: tl.tensor, targets: tl.tensor, out: tl.tensor,
    rows: int, CLASSES: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Write each row's logsumexp, and below that its target's logit."""
    row = tl.program_id(0)
    logits += row.to(tl.int64) * CLASSES
    peak, total = -3e38, 0.0
    for start in range(0, CLASSES, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)
        values = tl.load(logits + columns, columns < CLASSES, float("-inf")).to(tl.float32)
        higher = tl.maximum(peak, tl.max(values))
        total = total * tl.exp(peak - higher) + tl.sum(tl.exp(values - higher))
        peak = higher
    target = tl.load(targets + row)
    chosen = tl.load(logits + target, (target >= 0) & (target < CLASSES), 0.0)
    tl.store(out + row, peak + tl.log(total))
    tl.store(out + rows + row, chosen.to(tl.float32))


@triton.jit
def to_gradients(
    targets: tl.tensor, totals: tl.tensor, factors: tl.tensor, logits: tl.tensor,
    CLASSES: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row, columns = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    places = logits + row.to(tl.int64) * CLASSES + columns
    shares = tl.exp(tl.load(places, columns < CLASSES).to(tl.float32) - tl.load(totals + row))
    shares -= (columns == tl.load(targets + row)).to(tl.float32)
    tl.store(places, shares * tl.load(factors + row), columns < CLASSES)
