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
from typing import Any

import torch
from safetensors.torch import save_file

from shoal._writing import usual_mode
from shoal.data import ADAPTER, ADAPTER_WEIGHTS, GENERATION, PretrainedModel, Stored
from shoal.recipes.language._deltas import Delta, Deltas
from shoal.recipes.language._origin import digest_of_weights
from shoal.recipes.language._tokens import NewRows

_KEY = re.compile(r"base_model\.model\.(.+?)((?:\.base_layer)*)\.lora_([AB])\.weight")
_ROWS = ".token_adapter.trainable_tokens_delta"
_VARIANTS = (
    "use_dora",
    "lora_bias",
    "modules_to_save",
    "layer_replication",
    "alora_invocation_tokens",
)


def write_adapter(deltas: Deltas, base: str | None, dtype: torch.dtype, folder: Path) -> None:
    """`deltas` has transformers' names, and a module's stacks in the order of its parameters."""
    tensors, ranks, modules, stacks = {}, {}, [], list[str]()
    factors = {name: delta for name, delta in deltas.items() if isinstance(delta, Delta)}
    scale, tokens = next(iter(factors.values())).scale, {}
    for name, rows in deltas.items():
        if isinstance(rows, NewRows):
            tokens[home := name.removesuffix(".weight")] = list(rows.ids)
            tensors[f"base_model.model.{home}{_ROWS}"] = rows.values.to(dtype).clone()
    for name, delta in reversed(factors.items()):
        home, a, b = name.rpartition(".")[0], delta.a, delta.b
        if a.dim() == 2:
            modules.append(name := home)
        else:
            home += ".base_layer" * sum(other.startswith(f"{home}.") for other in stacks)
            stacks.append(name)
            a, b = a.flatten(0, 1), b.permute(1, 2, 0).flatten(1)
        ranks[name] = delta.a.shape[-2]
        for letter, factor in (("A", a), ("B", b)):
            tensors[f"base_model.model.{home}.lora_{letter}.weight"] = factor.to(dtype).clone()
    rank = min(ranks.values())
    others = {name: own for name, own in ranks.items() if own != rank}
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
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
    with usual_mode(folder / ADAPTER_WEIGHTS) as path:
        save_file({name: x.contiguous() for name, x in tensors.items()}, path, {"format": "pt"})
    (folder / ADAPTER).write_text(json.dumps(settings, indent=1))


class Published:
    """What --init-from names: a `model`, perhaps under an adapter."""

    def __init__(self, source: str, option: str = "--init-from") -> None:
        self.named = self.model = PretrainedModel(source, option)
        self._adapter = {} if self.named.file("config.json") else self.named.settings_in(ADAPTER)
        if self._adapter:
            if not isinstance(base := self._adapter.get("base_model_name_or_path"), str):
                raise self.named.refusal(
                    f"is an adapter that names no model; set base_model_name_or_path in {ADAPTER}."
                )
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

    def digest(self) -> str:
        return digest_of_weights({**self.model.weights, **self._factors})

    @cached_property
    def _factors(self) -> dict[str, Stored]:
        if not self._adapter:
            return {}
        variants = [name for name in _VARIANTS if self._adapter.get(name)]
        if self._adapter.get("peft_type") != "LORA" or variants:
            raise self._unusual([*variants, self._adapter.get("peft_type")][0])
        if (path := self.named.file(ADAPTER_WEIGHTS)) is None:
            raise self.named.refusal(f"lacks {ADAPTER_WEIGHTS}; copy it again.")
        return self.named.open(path)

    def _unusual(self, what: object) -> Exception:
        return self.named.refusal(
            f"is an adapter with {what}, which Shoal does not read; merge it with peft first."
        )

    def deltas(
        self, shapes: Mapping[str, torch.Size], is_transposed: Callable[[str], bool]
    ) -> Deltas:
        """The adapter's, for a model whose weights have these names in transformers."""
        deltas: Deltas = {}
        targets = self._adapter.get("target_parameters") or []
        for key in self._factors:
            if key.endswith(_ROWS):
                name = key.removeprefix("base_model.model.").removesuffix(_ROWS) + ".weight"
                deltas[name] = self._new_rows(key, shapes.get(name, ()))
                continue
            if (
                not (match := _KEY.fullmatch(key))
                or key.replace("lora_A", "lora_B") not in self._factors
            ):
                raise self._unusual(key)
            if match[3] == "B":
                continue
            home, depth = match[1], match[2].count(".")
            own = [name for name in shapes if name.rpartition(".")[0] == home]
            chosen = [name for name in own if any(f".{name}".endswith(f".{t}") for t in targets)]
            name = [*chosen[::-1][depth:], f"{home}.weight"][0]
            a, b = (self._factors[k].whole() for k in (key, key.replace("lora_A", "lora_B")))
            shape: tuple[int, ...] = shapes.get(name, ())
            if len(shape) == 3 and not len(a) % shape[0]:
                a, b = (
                    a.unflatten(0, (shape[0], -1)),
                    b.unflatten(1, (-1, shape[0])).permute(2, 0, 1),
                )
            scale = self._scale(name if chosen else home, a.shape[-2])
            deltas[name] = delta = Delta(a, b, scale, name in shapes and is_transposed(name))
            if delta.shape != shape:
                raise self._unfit(key)
        return deltas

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
        if not shape or (values := self._factors[key].whole()).shape != (len(ids), *shape[1:]):
            raise self._unfit(key)
        return NewRows(ids, values)

    def _scale(self, name: str, rank: int) -> float:
        patterns = self._adapter.get("alpha_pattern") or {}
        own = (alpha for end, alpha in patterns.items() if re.match(rf"(.*\.)?({end})$", name))
        alpha = next(own, self._adapter.get("lora_alpha", 8))
        return alpha / (math.sqrt(rank) if self._adapter.get("use_rslora") else rank)
