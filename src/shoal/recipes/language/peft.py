"""Adapters as peft stores them, and published models that may be an adapter on another.

peft wraps a module once for each of its stacks, with the last outermost. A stack's A is
(experts * rank, inputs), and its B is (outputs, rank * experts).
"""

import json
import math
import re
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import save_file

from shoal.data import (
    ADAPTER,
    ADAPTER_WEIGHTS,
    GENERATION,
    PretrainedModel,
    Stored,
    digest_of_files,
    is_hub_name,
)
from shoal.errors import _require_version
from shoal.ops import PACKINGS
from shoal.recipes.language.deltas import Delta, Deltas
from shoal.recipes.language.tokens import NewRows
from shoal.writing import usual_mode

_KEY = re.compile(r"base_model\.model\.(.+?)((?:\.base_layer)*)\.lora_([AB])\.weight")
_ROWS = ".token_adapter.trainable_tokens_delta"
# Up to transformers 4 each expert was a module. Its gate and up are the halves of a stack's row.
_EXPERT = re.compile(r".+\.([0-9]+)\.\w+")
_SECOND_HALVES = ("up_proj", "w3")
_PLACE = ("base_model_name_or_path", "revision")
_QUANTIZATION = "base_model_quantization"
# Shoal reads these, or they change nothing that saved factors add. Any other has to be off.
_KNOWN = {
    *(*_PLACE, _QUANTIZATION),
    *("peft_version", "task_type", "auto_mapping", "inference_mode", "runtime_config"),
    *("r", "rank_pattern", "lora_alpha", "alpha_pattern", "use_rslora", "lora_dropout"),
    *("target_modules", "target_parameters", "exclude_modules", "trainable_token_indices"),
    *("layers_to_transform", "layers_pattern", "fan_in_fan_out", "eva_config"),
    *("megatron_core", "qalora_group_size"),  # Each counts only with another field.
}
_OFF: tuple[Any, ...] = (None, False, [], {})
_ALLOWED: dict[str, tuple[Any, ...]] = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    # The others, such as PiSSA and OLoRA, take the adapter's first value out of the model.
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal"),
}


class Slot(NamedTuple):
    """A weight as transformers holds it."""

    shape: torch.Size
    is_transposed: bool
    is_of_linear: bool


class Quantization(NamedTuple):
    """How the weights under an adapter were quantized."""

    published: str | None = None
    """The format that the model's files have."""
    quantize: str | None = None
    """What --quantize packed them into."""


def write_adapter(
    deltas: Deltas,
    base: PretrainedModel,
    quantization: Quantization,
    dtype: torch.dtype,
    folder: Path,
) -> None:
    """Write deltas that have transformers' names, and a module's stacks in their order there."""
    tensors, ranks, modules, stacks = {}, {}, [], list[str]()
    factors = {name: delta for name, delta in deltas.items() if isinstance(delta, Delta)}
    scale, tokens = next(iter(factors.values())).scale or 1.0, {}
    for name, rows in deltas.items():
        if isinstance(rows, NewRows):
            tokens[home := name.removesuffix(".weight")] = list(rows.ids)
            tensors[f"base_model.model.{home}{_ROWS}"] = rows.values.to(dtype).clone()
    for name, delta in reversed(factors.items()):
        home, a, b = name.rpartition(".")[0], delta.a, delta.b * (delta.scale / scale)
        if a.dim() == 2 and delta.is_of_linear:
            modules.append(name := home)
        else:
            home += ".base_layer" * sum(other.startswith(f"{home}.") for other in stacks)
            stacks.append(name)
        if a.dim() == 3:
            a, b = a.flatten(0, 1), b.permute(1, 2, 0).flatten(1)
        ranks[name] = delta.a.shape[-2]
        for letter, factor in (("A", a), ("B", b)):
            tensors[f"base_model.model.{home}.lora_{letter}.weight"] = factor.to(dtype).clone()
    rank = min(ranks.values())
    others = {name: own for name, own in ranks.items() if own != rank}
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        **dict(zip(_PLACE, base.name_and_revision(), strict=True)),
        "r": rank,
        "lora_alpha": scale * rank,
        "lora_dropout": 0.0,
        "rank_pattern": others,
        "alpha_pattern": {name: scale * own for name, own in others.items()},
        "target_modules": modules[::-1],
        "target_parameters": stacks[::-1] or None,
        "fan_in_fan_out": any(d.is_transposed and d.a.dim() == 2 for d in factors.values()),
        "inference_mode": True,
        **({"trainable_token_indices": tokens} if tokens else {}),
    }
    if any(quantization):
        settings[_QUANTIZATION] = {"version": 1, **quantization._asdict()}
    with usual_mode(folder / ADAPTER_WEIGHTS) as path:
        save_file({name: x.contiguous() for name, x in tensors.items()}, path, {"format": "pt"})
    (folder / ADAPTER).write_text(json.dumps(settings, indent=1))


class Published:
    """What --init-from names: a `model`, perhaps under an adapter."""

    def __init__(
        self, source: str, option: str = "--init-from", model: PretrainedModel | None = None
    ) -> None:
        """Open the source. `model` takes the place of the one that an adapter names."""
        self.named = self.model = PretrainedModel(source, option)
        self._adapter = {} if self.named.file("config.json") else self.named.settings_in(ADAPTER)
        self.is_adapter = bool(self._adapter)
        if self.is_adapter and model:
            self.model = model
        elif self.is_adapter:
            if not isinstance(base := self._adapter.get("base_model_name_or_path"), str):
                raise self.named.refusal(
                    f"is an adapter that names no model; set base_model_name_or_path in {ADAPTER}."
                )
            if (revision := self._adapter.get("revision")) and is_hub_name(base):
                base = f"{base}@{revision}"
            self.model = PretrainedModel(base, f"{option} {source} is an adapter, whose model")

    def with_tokenizer(self, *files: str) -> PretrainedModel | None:
        return next((each for each in (self.named, self.model) if each.has_any(*files)), None)

    def has_chat_template(self) -> bool:
        return any(
            each.has_any("chat_template.jinja")
            or each.settings_in("tokenizer_config.json").get("chat_template")
            for each in (self.named, self.model)
        )

    def generation(self) -> dict[str, Any]:
        return self.named.settings_in(GENERATION) or self.model.settings_in(GENERATION)

    @property
    def quantize(self) -> str | None:
        """What --quantize packed the model into, in the run that trained the adapter."""
        match given := self._adapter.get(_QUANTIZATION):
            case None:
                return None
            case {"version": int() as version, "quantize": str() | None as name}:
                _require_version(f"{self.named.source}/{ADAPTER}", version, 1)
                if name is None or name in PACKINGS:
                    return name
        raise self._unusual(f"{_QUANTIZATION} {given!r:.80}")

    def adapter_digest(self) -> str | None:
        """Return a checksum of all of the adapter, but for where it says that its model is."""
        settings = {name: value for name, value in self._adapter.items() if name not in _PLACE}
        return digest_of_files(self.adapter_files, settings) if self.is_adapter else None

    @cached_property
    def adapter_files(self) -> list[Path]:
        if not self.is_adapter:
            return []
        for name, value in {"peft_type": None, **self._adapter}.items():
            if name not in _KNOWN and value not in _ALLOWED.get(name, _OFF):
                raise self._unusual(f"{name} {value!r:.80}")
        if (path := self.named.file(ADAPTER_WEIGHTS)) is None:
            raise self.named.refusal(f"lacks {ADAPTER_WEIGHTS}; copy it again.")
        return [path]

    @cached_property
    def factors(self) -> dict[str, Stored]:
        return {key: x for path in self.adapter_files for key, x in self.named.open(path).items()}

    def _unusual(self, what: object) -> Exception:
        return self.named.refusal(
            f"is an adapter with {what}, which Shoal does not read; merge it with peft first."
        )

    def deltas(self, slots: Mapping[str, Slot], renamed: Callable[[str], str]) -> Deltas:
        """Return the adapter's, in the order of `slots`.

        `renamed` gives today's name of a weight of an older release, or of a multimodal wrapper.
        That of one expert's is its stack's.
        """
        deltas: Deltas = {}
        stacks: dict[str, list[tuple[int, bool, Delta]]] = {}
        homes: dict[str, list[str]] = {}
        for name in slots:
            homes.setdefault(name.rpartition(".")[0], []).append(name.rpartition(".")[2])

        def now(home: str) -> str:
            return f"{home}.weight" if home in homes else renamed(f"{home}.weight")

        for key in self.factors:
            if key.endswith(_ROWS):
                name = now(key.removeprefix("base_model.model.").removesuffix(_ROWS))
                deltas[name] = self._new_rows(key, slots[name].shape if name in slots else ())
                continue
            pair = [re.sub("lora_[AB]", f"lora_{letter}", key) for letter in "AB"]
            if not (match := _KEY.fullmatch(key)) or not self.factors.keys() >= set(pair):
                raise self._unusual(key)
            if match[3] == "B":
                continue
            home, depth = match[1], match[2].count(".")
            a, b = (self.factors[k].whole() for k in pair)
            a, b = (x.to(torch.promote_types(x.dtype, torch.float32)) for x in (a, b))
            if a.dim() != 2 or b.shape[1:] != a.shape[:1]:
                raise self._unfit(key)
            name = now(home)
            if (
                (expert := _EXPERT.fullmatch(home))
                and name in slots
                and len(slots[name].shape) == 3
            ):
                part = Delta(a, b, self._scale(home, len(a)))
                stacks.setdefault(name, []).append(
                    (int(expert[1]), home.endswith(_SECOND_HALVES), part)
                )
                continue
            layer, targets = name.rpartition(".")[0], self._adapter.get("target_parameters") or []
            own = homes.get(layer, [])
            chosen = [n for n in own if any(f".{home}.{n}".endswith(f".{t}") for t in targets)]
            field = [*chosen[::-1][depth:], "weight"][0]
            if (slot := slots.get(name := f"{layer}.{field}")) is None:
                raise self._unfit(key)
            if len(slot.shape) == 3 and not len(a) % (count := slot.shape[0]):
                a, b = a.unflatten(0, (count, -1)), b.unflatten(1, (-1, count)).permute(2, 0, 1)
            scale = self._scale(f"{home}.{field}" if chosen else home, a.shape[-2])
            deltas[name] = delta = Delta(a, b, scale, slot.is_transposed, slot.is_of_linear)
            if delta.shape != slot.shape:
                raise self._unfit(key)
        for name, parts in stacks.items():
            deltas[name] = self._stacked(name, slots[name], parts)
        return {name: deltas[name] for name in slots if name in deltas}

    def _stacked(self, name: str, slot: Slot, parts: list[tuple[int, bool, Delta]]) -> Delta:
        """Join single experts' deltas. An expert that has none, or a lower rank, gets zeros."""
        experts, outputs, inputs = slot.shape
        halves = 2 if name.endswith("gate_up_proj") else 1
        rank, like = max(len(part.a) for *_, part in parts), parts[0][2].a
        a = like.new_zeros(experts, halves, rank, inputs)
        b = like.new_zeros(experts, halves, outputs // halves, halves, rank)
        for expert, is_second, part in parts:
            if expert >= experts or slot.is_transposed or part.shape != (outputs // halves, inputs):
                raise self._unfit(f"factors for expert {expert} of {name}")
            half, own = is_second * (halves - 1), slice(len(part.a))
            a[expert, half, own], b[expert, half, :, half, own] = part.a, part.scale * part.b
        return Delta(a.flatten(1, 2), b.flatten(3).flatten(1, 2), 1.0)

    def _unfit(self, key: str) -> Exception:
        return self.named.refusal(f"has {key}, which does not fit its model; check both.")

    @property
    def _tokens(self) -> dict[str, list[int]]:
        """The tokens whose rows the adapter replaces, by the end of each layer's name."""
        given = self._adapter.get("trainable_token_indices") or {}
        return given if isinstance(given, dict) else {"": given}

    def rows_needed(self) -> int:
        """Return how many rows the embedding needs for the adapter's own tokens."""
        return max((token + 1 for ids in self._tokens.values() for token in ids), default=0)

    def _new_rows(self, key: str, shape: tuple[int, ...]) -> NewRows:
        ids = next((ids for end, ids in self._tokens.items() if key.endswith(end + _ROWS)), [])
        if not shape or (values := self.factors[key].whole()).shape != (len(ids), *shape[1:]):
            raise self._unfit(key)
        return NewRows(ids, values)

    def _scale(self, name: str, rank: int) -> float:
        patterns = self._adapter.get("alpha_pattern") or {}
        own = (alpha for end, alpha in patterns.items() if re.match(rf"(.*\.)?({end})$", name))
        alpha = next(own, self._adapter.get("lora_alpha", 8))
        return alpha / (math.sqrt(rank) if self._adapter.get("use_rslora") else rank)
