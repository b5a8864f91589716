"""Attention over packed samples, behind transformers' interfaces for attention and masks.

Shapes: B rows, T tokens in each, N heads, D head size.
"""

import inspect
from typing import Any, NamedTuple

from torch import Tensor, nn

from shoal.errors import ShoalError
from shoal.nn.packed_batch import PackedBatch
from shoal.nn.transformers.experts import NAME
from shoal.ops import Drop, Sequences

_ATTENDING = {"full_attention", "sliding_attention", "chunked_attention"}


def has_indexer(model: nn.Module) -> bool:
    """Return whether a layer picks the best keys, and breaks ties by the padded length."""
    return any("Indexer" in type(module).__name__ for module in model.modules())


def can_pack(model: Any) -> bool:
    """Return whether tokens meet only in attention, which is told where the samples begin.

    A convolution, a recurrent state or an index of earlier keys would run on into the next sample.
    """
    config = model.config.get_text_config()
    return (
        model.is_backend_compatible()
        and "position_ids" in inspect.signature(model.forward).parameters
        and set(getattr(config, "layer_types", None) or ()) <= _ATTENDING
        and not any(isinstance(module, nn.Conv1d) for module in model.modules())
        and not has_indexer(model)
        # These count positions from another number than 0.
        and not any(hasattr(m, "create_position_ids_from_input_ids") for m in model.modules())
    )


class _Window(NamedTuple):
    """In place of the mask of a sliding or chunked layer."""

    size: int
    is_chunk: bool


def _mask(*, config: Any, local_size: int | None = None, **_: Any) -> _Window | None:
    is_chunk = local_size == getattr(config, "attention_chunk_size", None)
    return _Window(local_size, is_chunk) if local_size else None


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any,
    packed_batch: PackedBatch | None = None, **options: Any,
) -> tuple[Tensor, None]:  # fmt: skip
    """Map (B, N, T, D) to (B, T, N, D)."""
    packed = packed_batch
    own_mask = isinstance(attention_mask, Tensor) or options.get("position_bias") is not None
    if packed is None or own_mask:
        raise ShoalError(
            f"{type(module).__name__} makes its own mask, so samples can be neither packed nor "
            "split; add --no-packing, and use a layout without cp."
        )
    window, is_chunk = attention_mask or (None, False)
    if window and is_chunk:
        packed, window = _in_chunks(packed, window), None
    out = packed.attend(
        query.transpose(1, 2),
        key.transpose(1, 2),
        value.transpose(1, 2),
        sinks=options.get("s_aux"),
        window=window,
        softcap=options.get("softcap"),
        scale=options.get("scaling"),
        dropout=Drop(options["dropout"]) if options.get("dropout") else None,
    )
    return out, None


def _in_chunks(packed: PackedBatch, size: int) -> PackedBatch:
    """Return them with each chunk of a sample as a sequence of its own."""
    rows = [packed.ulysses.length] * len(packed.tokens)
    lengths = packed.sequences.lengths if packed.sequences else rows
    if max(lengths) <= size:
        return packed
    chunks = [min(size, length - start) for length in lengths for start in range(0, length, size)]
    return packed._replace(sequences=Sequences.of(chunks, packed.tokens.device))


def packing_attention() -> str:
    """Register the implementation, which needs the argument `packed_batch`, and return its name."""
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(NAME, _attend)
    AttentionMaskInterface.register(NAME, _mask)
    return NAME
