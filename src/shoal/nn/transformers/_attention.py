"""Attention over packed samples, behind transformers' interfaces for attention and masks.

Shapes: B rows, T tokens in each, N heads, D head size.
"""

import inspect
import math
import sys
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shoal.errors import ShoalError
from shoal.nn._context import Context
from shoal.nn._segments import Segments
from shoal.nn.transformers._experts import NAME
from shoal.ops import causal_attention

_ATTENDING = {"full_attention", "sliding_attention", "chunked_attention"}
_BEYOND_SDPA = ("softcap", "s_aux")


def has_indexer(model: nn.Module) -> bool:
    """It picks the keys with the best scores, and among equal ones by the batch's padded length."""
    return any("Indexer" in type(module).__name__ for module in model.modules())


def can_pack(model: Any) -> bool:
    """Whether tokens meet only in attention, which is told where the samples begin.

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
    allows: Any


def _mask(*, mask_function: Any, local_size: int | None = None, **_: Any) -> _Window | None:
    return _Window(local_size, mask_function) if local_size else None


def _attend(
    has_sdpa: bool, module: nn.Module, query: Tensor, key: Tensor, value: Tensor,
    attention_mask: Any, segments: Segments | None = None, **options: Any,
) -> tuple[Tensor, None]:  # fmt: skip
    """(B, N, T, D) to (B, T, N, D)."""
    own_mask = isinstance(attention_mask, Tensor) or options.get("position_bias") is not None
    if segments is None or own_mask:
        raise ShoalError(
            f"{type(module).__name__} makes its own mask, so samples can be neither packed nor "
            "split; add --no-packing, and use a layout without cp."
        )
    sizes = segments.sizes or [segments.context.length]
    window = attention_mask if attention_mask and attention_mask.size < max(sizes) else None
    has_sdpa = has_sdpa and all(options.get(name) is None for name in _BEYOND_SDPA)
    slides = window is None or window.size == options.get("sliding_window")  # Else it has chunks.
    if has_sdpa and slides and not options.get("dropout"):
        factor = (options.get("scaling") or query.shape[3] ** -0.5) * math.sqrt(query.shape[3])
        query = query if math.isclose(factor, 1, rel_tol=1e-15) else query * factor
        attend = partial(causal_attention, lengths=sizes, window=window.size if window else None)
    else:
        attend = partial(
            _as_the_family_does, module, has_sdpa, window, sizes, segments.context, options
        )
    return segments.attend(attend, *(x.transpose(1, 2) for x in (query, key, value))), None


def _for_own_heads(module: Any, context: Context, query: Tensor, key: Tensor) -> Any:
    """A stand-in with what transformers' attention functions read of a layer."""
    own = SimpleNamespace(**vars(module))
    own.num_key_value_groups = query.shape[2] // key.shape[2]
    if (sinks := getattr(module, "sinks", None)) is not None:
        own.sinks = context.own_heads(sinks, query.shape[2])
    return own


def _as_the_family_does(
    module: nn.Module, has_sdpa: bool, window: _Window | None, sizes: list[int],
    context: Context, options: dict[str, Any], *inputs: Tensor,
) -> Tensor:  # fmt: skip
    """One sample at a time, for inputs (B, T, N, D)."""
    from transformers import masking_utils as masks
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    family: Any = sys.modules[type(module).forward.__module__]
    attend: Any = sdpa_attention_forward if has_sdpa else family.eager_attention_forward
    if context.group.size > 1:
        module = _for_own_heads(module, context, *inputs[:2])
    results = []
    for parts in zip(*(x.split(sizes, 1) for x in inputs), strict=True):
        rows, size = parts[0].shape[:2]
        mask = (masks.sdpa_mask if has_sdpa else masks.eager_mask)(
            batch_size=rows,
            q_length=size,
            kv_length=size,
            mask_function=window.allows if window else masks.causal_mask_function,
            allow_is_causal_skip=window is None,
            dtype=parts[0].dtype,
            device=parts[0].device,
        )
        results.append(attend(module, *(x.transpose(1, 2) for x in parts), mask, **options)[0])
    return torch.cat(results, 1)


def packing_attention(model: Any) -> str:
    """The name of the implementation, which is registered. It needs the argument `segments`."""
    from transformers import AttentionInterface, AttentionMaskInterface

    name = NAME if model._supports_sdpa else f"{NAME}-plain"
    AttentionInterface.register(name, partial(_attend, model._supports_sdpa))
    AttentionMaskInterface.register(name, _mask)
    return name
