"""Runs a model of transformers for the generator.

Shapes: B running sequences, S positions, V vocabulary.
"""

import inspect
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shoal.errors import ShoalError
from shoal.generation import CachedDecoder, Decoder, DecodingStep
from shoal.nn import Routing
from shoal.nn.transformers import TransformersExperts, can_pack, causal_lm_loss_of, has_indexer
from shoal.parallel import mesh_of
from shoal.recipes.lm.model import length_dependent_from

# What families call their cache, as an argument and in their output.
_CACHES = ("cache", "past_key_values", "cache_params")


def takes_shoals_cache(model: Any, packing: bool) -> bool:
    """Return whether a sequence's past is only its keys and values, at positions of its own."""
    is_chunked = getattr(model.config.get_text_config(), "attention_chunk_size", None)
    return packing and can_pack(model) and not is_chunked and not length_dependent_from(model)


def decoder_of(model: Any, packing: bool, device: torch.device) -> Decoder:
    if takes_shoals_cache(model, packing):
        forward = partial(_packed_logits, model, _arguments_of(model))
        return CachedDecoder(forward, device, mesh_of(model))
    require_stages_to_generate(
        model, packing, mesh.group("pp").size if (mesh := mesh_of(model)) else 1
    )
    return FamilyDecoder(model, device)


def require_stages_to_generate(model: Any, packing: bool, stages: int) -> None:
    if stages > 1 and not takes_shoals_cache(model, packing):
        raise ShoalError(
            f"pp cannot split {model.config.model_type} for generating, since the family's own "
            "cache needs every layer; use fsdp, ep or tp."
        )


def router_of(block: nn.Module) -> tuple[nn.Module, int] | None:
    """Return the layer of a block that holds its experts, and how many there are."""
    for layer in block.modules():
        for child in layer.children():
            if isinstance(child, TransformersExperts):
                return layer, len(child.get_parameter("down_proj"))
    return None


def _arguments_of(model: Any) -> set[str]:
    return set(inspect.signature(model.forward).parameters)


def _call(model: Any, routing: Routing | None, **given: Any) -> Any:
    try:
        return model(**given, **({"routing": routing} if routing else {}))
    finally:
        causal_lm_loss_of(model).forget_routing()


def _packed_logits(
    model: Any, arguments: set[str], step: DecodingStep, routing: Routing | None
) -> Tensor:
    given: dict[str, Any] = {"position_ids": step.positions, "packed_batch": step}
    given |= {"attention_mask": torch.ones_like(step.tokens, dtype=torch.bool), "use_cache": False}
    if "logits_to_keep" not in arguments:
        return _call(model, routing, input_ids=step.tokens, **given).logits[0, step.last]
    return _call(model, routing, input_ids=step.tokens, logits_to_keep=step.last, **given).logits[0]


class FamilyDecoder:
    """The decoder of a family with a state of its own, such as a recurrent one.

    It uses the family's attention and cache, whose rows cannot be joined later. So sequences start
    together, padded on the left. Where padding would show, only equally long prompts do.
    """

    def __init__(self, model: Any, device: torch.device) -> None:
        self._model, self._device, self._arguments = model, device, _arguments_of(model)
        self._pads = "position_ids" in self._arguments and not (
            has_indexer(model) or length_dependent_from(model) or _counts_by_itself(model)
        )
        self._cache_name = next((n for n in _CACHES if n in self._arguments), "past_key_values")
        self._cache: Any = None
        self._real = torch.ones(0, 0)

    def admits(self, running: int, first: Sequence[int], prompt: Sequence[int]) -> bool:
        return not running and (self._pads or len(first) == len(prompt))

    def step(
        self, kept: Sequence[int], tokens: Sequence[int], prompts: Sequence[Sequence[int]],
        copies: Sequence[int], routing: Routing | None,
    ) -> tuple[Tensor, list[Tensor]]:  # fmt: skip
        if prompts:
            self._cache, self._real = None, self._padded([[1] * len(each) for each in prompts])
            self._ids = self._padded(prompts)
            self._owners = [number for number, count in enumerate(copies) for _ in range(count)]
        else:
            self._continue([self._owners[row] for row in kept], tokens)
        # A family without a cache that can be rearranged reads its sequences again.
        ids = self._ids if self._cache is None else self._ids[:, -1:]
        given: dict[str, Any] = {self._cache_name: self._cache, "use_cache": True}
        positions = (self._real.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        if self._pads:
            given |= {"attention_mask": self._real, "position_ids": positions}
        given |= {"logits_to_keep": 1} if "logits_to_keep" in self._arguments else {}
        with causal_lm_loss_of(self._model).as_published():
            out = _call(self._model, routing, input_ids=ids, **given)
        caches = (out.get(name) for name in _CACHES)
        self._cache = next((each for each in caches if hasattr(each, "reorder_cache")), None)
        places = torch.arange(ids.numel(), device=self._device).view(ids.shape)
        read = [len(prompts[row]) if prompts else 1 for row in self._owners]
        own = [places[row, -count:] for row, count in zip(self._owners, read, strict=True)]
        return out.logits[self._owners, -1], own

    def _padded(self, rows: Sequence[Sequence[int]]) -> Tensor:
        longest = max(map(len, rows))
        return torch.tensor([[*[0] * (longest - len(r)), *r] for r in rows], device=self._device)

    def _continue(self, sources: list[int], tokens: Sequence[int]) -> None:
        """Make the cache's rows copies of its `sources`, and give each a further token."""
        if self._cache is not None and sources != list(range(len(self._ids))):
            self._cache = _reordered(self._cache, torch.tensor(sources, device=self._device))
        new = self._padded([[token] for token in tokens])
        self._ids = torch.cat([self._ids[sources], new], 1)
        self._real = torch.cat([self._real[sources], torch.ones_like(new)], 1)
        self._owners = list(range(len(sources)))


def _reordered(cache: Any, sources: Tensor) -> Any:
    """Return None for a cache with rows of its own, of which its inherited method knows nothing."""
    own = vars(type(cache))
    if "batch_select_indices" in own and "reorder_cache" not in own:
        return None
    cache.reorder_cache(sources)
    return cache


def _counts_by_itself(model: Any) -> bool:
    return any(hasattr(m, "create_position_ids_from_input_ids") for m in model.modules())
