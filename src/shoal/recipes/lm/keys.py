"""Between the keys in a model's files and its weights' names, by transformers' conversions."""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shoal.data import Index, Stored
from shoal.recipes.lm.quantized import Quantized, Refusal, quantized

Specs = Mapping[str, tuple[str, list[int]]]
"""The dtype and the shape of each key."""

_JOINING_ROWS = {("MergeModulelist", 0), ("Concatenate", 1)}


def specs_of(weights: Mapping[str, Stored] | Mapping[str, Tensor]) -> dict[str, Any]:
    """Return the keys' dtypes and shapes, as an export has them: quantized ones are in half."""

    def dtype_of(x: Stored | Tensor) -> str:
        is_rounded = isinstance(x, Quantized) and x.dtype.itemsize > 2
        return str(torch.bfloat16 if is_rounded else x.dtype).removeprefix("torch.")

    return {key: (dtype_of(x), list(x.shape)) for key, x in weights.items()}


def _meta(spec: tuple[str, list[int]]) -> Tensor:
    return torch.empty(spec[1], dtype=getattr(torch, spec[0]), device="meta")


@dataclass
class _Group:
    """Keys that together make some weights: most often one of each, or the experts of a stack."""

    first: str
    converter: Any
    keys: dict[str, list[str]] = field(default_factory=dict)
    """By the pattern that they match."""
    made: dict[str, Tensor] = field(default_factory=dict)
    """On the meta device."""

    def all_keys(self) -> list[str]:
        return [key for keys in self.keys.values() for key in keys]

    def convert(self, model: Any, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        if self.converter is None:
            return {self.first: next(iter(tensors.values()))}
        converter = copy.deepcopy(self.converter)
        for pattern, keys in self.keys.items():
            for key in (key for key in keys if key in tensors):
                converter.add_tensor(self.first, key, pattern, tensors[key])
        made = converter.convert(self.first, model=model, config=model.config)
        return {name: x[0] if isinstance(x, list) else x for name, x in made.items()}

    def by_expert(self) -> bool:
        """Return whether each row of a stack is made from its own keys, or its own rows of them."""

        def keeps_rows(step: Any) -> bool:
            dims = [getattr(step, name) for name in ("dim", "dim0", "dim1") if hasattr(step, name)]
            if type(step).__name__ == "MergeModulelist":
                return dims == [0]
            return bool(dims) and not {0, -3} & set(dims) and not getattr(step, "check_dims", False)

        is_stack = all(x.dim() == 3 for x in self.made.values())
        return is_stack and all(map(keeps_rows, self.converter.operations))

    def weight(self, model: Any, files: Mapping[str, Stored], name: str) -> Stored:
        """Return one that it makes: a quantized one, if the keys are and their rows stay whole."""
        parts, shape = {key: files[key] for key in self.all_keys()}, self.made[name].shape
        first = next(iter(parts.values()))
        if self.converter is None:
            return first
        coded = [x for x in parts.values() if isinstance(x, Quantized) and not x.is_transposed]
        steps = {(type(s).__name__, getattr(s, "dim", None)) for s in self.converter.operations}
        is_alike = len(coded) == len(parts) and len({x.format for x in coded}) == 1
        if not (is_alike and self.by_expert() and steps <= _JOINING_ROWS):
            dtype = torch.promote_types(self.made[name].dtype, first.dtype)
            return Stored(shape, dtype, partial(self._read, model, parts, name, dtype))

        def joined(each: list[Stored]) -> Stored:
            own = dict(zip(parts, each, strict=True))
            read = partial(self._read, model, own, name, torch.uint8)
            return Stored(shape[:-1] + each[0].shape[-1:], torch.uint8, read)

        codes, scales = joined([x.codes for x in coded]), joined([x.scales for x in coded])
        return quantized(coded[0].format, codes, scales, False)

    def _read(
        self, model: Any, files: Mapping[str, Stored], name: str, dtype: torch.dtype, index: Index
    ) -> Tensor:
        if not self.by_expert():
            return self.convert(model, {k: files[k].whole() for k in self.all_keys()})[name][index]
        part = torch.empty([s.stop - s.start for s in index], dtype=dtype)
        for row, expert in zip(part, range(index[0].start, index[0].stop), strict=True):
            own = {}
            for keys in self.keys.values():
                if len(files[keys[0]].shape) == 3:
                    own[keys[0]] = files[keys[0]].read((slice(expert, expert + 1),))
                else:
                    own[keys[expert]] = files[keys[expert]].whole()
            row.copy_(self.convert(model, own)[name][0][index[1:]])
        return part


class Keys:
    """For a `model` on the meta device, and the keys of the files that it came in."""

    def __init__(self, model: Any, specs: Specs, refusal: Refusal) -> None:
        from transformers import core_model_loading as loading
        from transformers.conversion_mapping import get_model_conversion_mapping

        self._model, self._specs, self._refusal = model, specs, refusal
        self._state = state = model.state_dict(keep_vars=True)
        first_names = {x: name for name, x in (*model.named_parameters(), *model.named_buffers())}
        self._untied = {name: first_names[tensor] for name, tensor in state.items()}
        steps = get_model_conversion_mapping(model)
        renamings = [step for step in steps if isinstance(step, loading.WeightRenaming)]
        converters = [step for step in steps if isinstance(step, loading.WeightConverter)]
        by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
        groups: dict[str, _Group] = {}
        self.others: list[str] = []
        """Keys that the model has no use for, such as those of a vision tower."""
        rules = renamings, converters, model.base_model_prefix, state
        self._rename = lambda key: loading.rename_source_key(key, *rules)
        for key in sorted(specs, key=loading.dot_natural_key):
            name, pattern = self._rename(key)
            if name not in state and key in state:
                name, pattern = key, None
            if name in state:
                group = groups.setdefault(name, _Group(name, by_pattern.get(pattern or "")))
                group.keys.setdefault(pattern or key, []).append(key)
            else:
                self.others.append(key)
        self._groups, self._used = list(groups.values()), [s for s in steps if s.was_used()]
        for group in self._groups:
            self._measure(group)

    def _measure(self, group: _Group) -> None:
        tensors = {key: _meta(self._specs[key]) for key in group.all_keys()}
        for key, tensor in tensors.items():
            is_coded = tensor.itemsize == 1 or not tensor.is_floating_point()
            if is_coded and self._state[group.first].is_floating_point():
                raise self._refusal(
                    f"has {key} quantized to {self._specs[key][0]}, without the scales or the "
                    "quantization_config that go with it; give a whole model, or a copy in bf16."
                )
        try:
            group.made = group.convert(self._model, tensors)
        except (RuntimeError, ValueError, KeyError, IndexError):
            raise self._refusal(
                f"lacks some of the parts of {group.first}; give a whole model."
            ) from None
        for name, tensor in group.made.items():
            if tensor.shape != self._state[name].shape:
                raise self._refusal(
                    f"has {name} of shape {list(tensor.shape)}, and its config.json implies "
                    f"{list(self._state[name].shape)}; copy both from one model."
                )

    def weights(self, files: Mapping[str, Stored]) -> dict[str, Stored]:
        """Return the weights under the model's names. A tied one has the first of its names."""
        found: dict[str, Stored] = {}
        for group in self._groups:
            for name in group.made:
                stored = group.weight(self._model, files, name)
                first, corner = found.setdefault(self._untied[name], stored), (slice(0, 1),)
                if first is not stored and not first.read(corner).equal(stored.read(corner)):
                    raise self._refusal(
                        f"ties {name} to {self._untied[name]}, but has other values for it; "
                        "correct tie_word_embeddings in config.json."
                    )
        for name in (name for name in self._untied.values() if name not in found):
            raise self._refusal(f"lacks the weight {name}; give a whole model.")
        return found

    def files(self, weights: Mapping[str, Stored]) -> Iterator[tuple[str, Tensor]]:
        """Yield each key with its values. `weights` has the `others` under their keys."""
        from transformers.core_model_loading import dot_natural_key, revert_weight_conversion

        self._model._weight_conversions = self._used
        for group in self._groups:
            tensors = {name: weights[self._untied[name]].whole() for name in group.made}
            if group.converter is not None:
                tensors = revert_weight_conversion(self._model, tensors)
            # Its names may differ from the files' by a prefix.
            names, keys = (
                sorted(each, key=dot_natural_key) for each in (tensors, group.all_keys())
            )
            yield from zip(keys, (tensors[name] for name in names), strict=True)
        yield from ((key, weights[key].whole()) for key in self.others)

    def tied(self) -> dict[str, str]:
        """Return the first name of the weight that each key holds as it is."""
        plain = (group for group in self._groups if group.converter is None)
        return {key: self._untied[group.first] for group in plain for key in group.all_keys()}

    def renamed(self, key: str) -> str:
        """Return the name of the weight that a key would hold, or for an expert's of its stack."""
        name, pattern = self._rename(key)
        return name if pattern is None or "*" in pattern else key


def usual_specs(model: Any) -> dict[str, Any]:
    """Return the specs of the files that transformers would write for a model."""
    from transformers.core_model_loading import revert_weight_conversion

    tensors = dict((*model.named_parameters(), *model.named_buffers()))
    saved = {name: x for name, x in model.state_dict().items() if name in tensors}
    return specs_of(revert_weight_conversion(model, saved))
