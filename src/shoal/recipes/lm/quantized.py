"""Quantized weights in a model's files, and those that --quantize packs as they are read.

Each is a `Quantized`, which reads as its decoded values. So merging, exporting and full tuning need
no code of their own, while a frozen layer takes the codes and the scales as they are.
"""

import json
import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor, nn

from shoal.data import Index, Stored
from shoal.errors import ShoalError
from shoal.nn import EARLIER, SCALES, adapt_linear, store_quantized
from shoal.nn.transformers import foreign_experts
from shoal.ops import E8M0, FP32, NF4, Format, FrozenWeight, decode, pack_codes, pack_scales
from shoal.parallel import SplitPlan
from shoal.recipes.language import Merged, decodes_its_weights, factor_names, tp_styles

Refusal = Callable[[str], ShoalError]
Files = Mapping[str, Stored]

MXFP4 = Format("mxfp4", 32, E8M0)
_VALUES_AT_ONCE = 1 << 20
_OF_A_ROUTER = re.compile(r"(^|\.)(gate|\w+_gate|\w*router\w*)(\.|$)")
_NF4_STATE = ".quant_state.bitsandbytes__nf4"
_NF4_PARTS = (_NF4_STATE, ".absmax", ".quant_map", ".nested_absmax", ".nested_quant_map")
_NF4_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
_OTHER_SCALES = torch.bfloat16, torch.float16, torch.float8_e8m0fnu
_WHOLE_MODEL = "copy the model again."


@dataclass(frozen=True)
class Quantized(Stored):
    format: Format
    codes: Stored
    scales: Stored
    """Both are bytes (..., outputs, any), as a `FrozenWeight` has them."""
    is_transposed: bool
    """Whether the decoded values are (..., inputs, outputs)."""


def _in_pieces(
    shape: tuple[int, ...], dtype: torch.dtype, read: Callable[..., Tensor], width: int = 1
) -> Stored:
    """Return a tensor that calls `read(*slices)` for a few rows or one expert at a time.

    For each of its own elements, `read` handles `width` values.
    """
    step = max(1, _VALUES_AT_ONCE // (math.prod(shape[1:]) * width))

    def whole(index: Index) -> Tensor:
        given = (*index, *[slice(None)] * (len(shape) - len(index)))
        first, *rest = (slice(*s.indices(n)[:2]) for s, n in zip(given, shape, strict=True))
        out = torch.empty([s.stop - s.start for s in (first, *rest)], dtype=dtype, device="cpu")
        for start in range(first.start, first.stop, step):
            piece = read(slice(start, min(first.stop, start + step)), *rest)
            out[start - first.start : start - first.start + step] = piece
        return out

    return Stored(torch.Size(shape), dtype, whole)


def _whole_rows(tensor: Stored, rows: Index) -> Tensor:
    return tensor.read((*rows, *(slice(0, size) for size in tensor.shape[len(rows) :])))


def quantized(form: Format, codes: Stored, scales: Stored, is_transposed: bool) -> Quantized:
    """Return the weight that these codes and scales stand for."""

    def read(*index: slice) -> Tensor:
        *rows, columns = (*index[:-2], index[-1], index[-2]) if is_transposed else index
        held = slice(columns.start // form.per_byte, -(-columns.stop // form.per_byte))
        first, own = held.start * form.per_byte, _whole_rows(scales, tuple(rows))
        weight = FrozenWeight(codes.read((*rows, held)), form, own, form.table(), first)
        values = decode(weight, form.dtype)[..., columns.start - first : columns.stop - first]
        return values.mT if is_transposed else values

    meta = FrozenWeight(torch.empty(codes.shape, device="meta"), form)
    values = _in_pieces((meta.mT if is_transposed else meta).shape, form.dtype, read)
    return Quantized(values.shape, form.dtype, values.read, form, codes, scales, is_transposed)


def packed(name: str, weight: Stored, form: Format, is_transposed: bool) -> Stored:
    """Return a weight in `form`. Any part is packed from whole rows, so no split changes it.

    Adapters that were merged into it stay on top, as packing would round them away.
    """
    if isinstance(weight, Merged):
        base = packed(name, weight.base, form, is_transposed)
        return reduce(lambda below, delta: delta.added_to(below), weight.deltas, base)
    *rows, inputs = weight.shape
    if is_transposed:
        rows[-1], inputs = inputs, rows[-1]

    def part(pack: Callable[[Tensor, Format], Tensor], *index: slice) -> Tensor:
        if is_transposed:
            values = weight.read((*index[:-2], slice(0, inputs), index[-2])).mT
        else:
            values = _whole_rows(weight, index[:-1])
        if values.numel() and not values.abs().amax().isfinite():
            raise ShoalError(f"--quantize cannot pack {name}, which has NaN or infinite values.")
        found = pack(values.flatten(0, -2), form)
        return found.unflatten(0, values.shape[:-1])[..., index[-1]]

    codes, scales = (
        _in_pieces((*rows, size), torch.uint8, partial(part, pack), inputs // size or 1)
        for pack, size in (
            (pack_codes, inputs // form.per_byte),
            (pack_scales, form.scale_bytes(inputs)),
        )
    )
    return quantized(form, codes, scales, is_transposed)


def quantizable(model: Any) -> dict[str, bool]:
    """Return the matrices of the experts and the linear layers, and whether each is transposed.

    The head and the routers are not among them.
    """
    found, head = {}, model.get_output_embeddings()
    for name, layer in model.named_modules():
        is_plain = type(layer) is nn.Linear and layer is not head
        if is_plain and not _OF_A_ROUTER.search(name) and layer.in_features % 2 == 0:
            found[f"{name}.weight"] = False
    for name, experts in foreign_experts(model).items():
        for slot in ("gate_up_proj" if experts.has_gate else "up_proj", "down_proj"):
            if getattr(experts, slot).shape[1 if experts.is_transposed else 2] % 2 == 0:
                found[f"{name}.{slot}"] = experts.is_transposed
    return found


def formats_of(weights: Files) -> dict[str, Format]:
    """Return the formats of the weights that are quantized, under any adapters."""
    bases = {name: Merged.apart(weight)[0] for name, weight in weights.items()}
    return {name: x.format for name, x in bases.items() if isinstance(x, Quantized)}


def keep_quantized(
    model: nn.Module, plan: SplitPlan, formats: Mapping[str, Format], weights: Files
) -> None:
    """Give codes and scales to the frozen layers that can take them. The others load decoded."""
    styles = tp_styles(model, plan)
    for home in dict.fromkeys(name.rpartition(".")[0] for name in formats):
        layer: Any = model.get_submodule(home)
        names = {slot: f"{home}.{slot}" for slot in factor_names(layer)}
        parts = [Merged.apart(weights[name]) for name in names.values() if name in weights]
        is_turned = getattr(layer, "is_transposed", False)
        if not decodes_its_weights(model, home) or any(
            isinstance(base, Quantized) and base.is_transposed != is_turned for base, _ in parts
        ):
            continue
        kept = [s for s, n in names.items() if n in formats and not getattr(layer, s).requires_grad]
        if rank := max((sum(d.b.shape[-1] for d in deltas) for _, deltas in parts), default=0):
            if len(kept) < len(names):
                continue
            if isinstance(layer, nn.Linear):
                adapt_linear(layer, styles.get(layer), rank, 1.0, EARLIER)
            else:
                layer.adapt(rank, 1.0, EARLIER)
            getattr(layer, EARLIER).requires_grad_(False)
        for slot in kept:
            store_quantized(layer, slot, formats[names[slot]], styles.get(layer))


def stored_part(weights: Files, name: str, shape: torch.Size, index: Index) -> Tensor:
    """Return a part of the codes, the scales or an earlier factor that `keep_quantized` added."""
    home, is_factor, factor = name.partition(f".{EARLIER}.")
    if not is_factor:
        base = Merged.apart(weights[name.removesuffix(SCALES)])[0]
        assert isinstance(base, Quantized)
        return (base.scales if name.endswith(SCALES) else base.codes).read(index)
    slots = {"a": "weight", "b": "weight", "down_a": "down_proj", "down_b": "down_proj"}
    found = (f"{home}.{slots.get(factor, slot)}" for slot in ("gate_up_proj", "up_proj"))
    deltas = Merged.apart(weights[next(each for each in found if each in weights)])[1]
    # Both of an expert's matrices have the larger of their ranks.
    whole, start = torch.zeros(shape, dtype=torch.float64, device="cpu"), 0
    for delta in deltas:
        own, dim = (delta.a, -2) if factor.endswith("a") else (delta.scale * delta.b, -1)
        whole.narrow(dim, start, own.shape[dim]).copy_(own)
        start += own.shape[dim]
    return whole[index]


def _quantization_config(settings: Mapping[str, Any]) -> Any:
    text = settings.get("text_config") or {}
    return settings.get("quantization_config") or text.get("quantization_config")


def unquantized(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return a config.json as it would be for the decoded weights."""
    own = {name: value for name, value in settings.items() if name != "quantization_config"}
    return own | {"text_config": unquantized(text)} if (text := own.get("text_config")) else own


def published_format(settings: Mapping[str, Any], refusal: Refusal) -> Format | None:
    """Return the format that a config.json declares, or refuse one that Shoal does not read."""
    if not (given := _quantization_config(settings)):
        return None
    if not isinstance(given, dict):
        raise refusal("has a quantization_config that is no object; correct config.json.")
    method = given.get("quant_method") or "bitsandbytes"
    if method == "mxfp4":
        return MXFP4
    if method == "bitsandbytes":
        kind = given.get("bnb_4bit_quant_type", "fp4") if given.get("load_in_4bit") else "int8"
        if kind == "nf4":
            return Format("nf4", 64, FP32)
        method = f"bitsandbytes to {kind}"
    elif method == "fp8" and given.get("expert_dtype", "fp8") != "fp8":
        method = f"fp8 with experts in {given['expert_dtype']}"
    elif method == "fp8":
        match given.get("weight_block_size", [128, 128]):
            case [int() as rows, int() as columns] if min(rows, columns) > 0:
                return Format("fp8", columns, FP32, torch.float32)
            case other:
                method = f"fp8 with weight_block_size {json.dumps(other)}"
    raise refusal(
        f"is quantized by {method}, and Shoal reads MXFP4, block FP8 and bitsandbytes' NF4; give "
        "the model that it was made from, or save a copy in bf16 with the library that quantized "
        "it. --quantize nf4 then packs that."
    )


def declared_formats(model: Any, settings: Mapping[str, Any], form: Format) -> dict[str, Format]:
    """Return the weights that a config.json says are in `form`, for a plan that reads no more."""
    given = _quantization_config(settings)
    lists = ("modules_to_not_convert", "ignored_layers", "llm_int8_skip_modules")
    spared = [re.escape(p).replace(r"\*", ".*") for key in lists for p in given.get(key) or ()]
    dims = {"mxfp4": (3,), "nf4": (2,), "fp8": (2, 3)}[form.name]
    return {
        name: form
        for name in quantizable(model)
        if model.get_parameter(name).dim() in dims
        if not any(re.search(rf"(^|\.){pattern}(\.|$)", name) for pattern in spared)
    }


def decoded_files(files: Files, settings: Mapping[str, Any], refusal: Refusal) -> dict[str, Stored]:
    """Return a model's tensors, with one `Quantized` for the keys that make up each such weight."""
    found, form = dict(files), published_format(settings, refusal)
    if form is None:
        return found
    reader = _Reader(found, refusal)
    if form.name == "fp8":
        blocks = _quantization_config(settings).get("weight_block_size", [128, 128])
        weights = dict(reader.fp8(form, blocks[0]))
    else:
        weights = dict(reader.mxfp4() if form.name == "mxfp4" else reader.nf4())
    return found | weights


class _Reader:
    """Takes each quantized weight's keys out of the `files`, and checks them."""

    def __init__(self, files: dict[str, Stored], refusal: Refusal) -> None:
        self._files, self._refusal = files, refusal

    def _named(self, *endings: str) -> list[str]:
        """Return the keys that have one of these endings, without it."""
        names = (k.removesuffix(end) for k in self._files for end in endings if k.endswith(end))
        return list(dict.fromkeys(names))

    def _take(self, key: str, of: str, *dtypes: torch.dtype) -> Stored:
        if key not in self._files:
            raise self._refusal(f"lacks {key}, a part of the quantized {of}; {_WHOLE_MODEL}")
        if (found := self._files.pop(key)).dtype not in (dtypes or [found.dtype]):
            raise self._refusal(f"has {key} in {found.dtype}, and not {dtypes[0]}; {_WHOLE_MODEL}")
        return found

    def _require(self, key: str, found: Stored, shape: tuple[int, ...], blocks: object) -> None:
        if found.shape != shape:
            raise self._refusal(
                f"has {key} of shape {list(found.shape)}, and blocks of {blocks} imply "
                f"{list(shape)}; copy the weights and config.json from one model."
            )

    def mxfp4(self) -> Iterator[tuple[str, Quantized]]:
        """Yield gpt-oss's stacks, whose codes are (experts, outputs, blocks, 16)."""
        size = MXFP4.block // 2

        def codes(blocks: Stored, *index: slice) -> Tensor:
            return _whole_rows(blocks, index[:-1]).flatten(-2)[..., index[-1]]

        for name in self._named("_blocks", "_scales"):
            blocks = self._take(f"{name}_blocks", name, torch.uint8)
            scales = self._take(f"{name}_scales", name, torch.uint8)
            rows = (*blocks.shape, 1, 1, 1)[:3]
            self._require(f"{name}_blocks", blocks, (*rows, size), MXFP4.block)
            self._require(f"{name}_scales", scales, rows, MXFP4.block)
            flat = _in_pieces((*rows[:2], rows[2] * size), torch.uint8, partial(codes, blocks))
            yield name, quantized(MXFP4, flat, scales, True)

    def fp8(self, form: Format, height: int) -> Iterator[tuple[str, Quantized]]:
        """Yield e4m3 matrices with a scale for each block. Each row gets a copy of its blocks'."""

        def codes(values: Stored, *index: slice) -> Tensor:
            return values.read(index).view(torch.uint8)

        def by_row(scales: Stored, *index: slice) -> Tensor:
            *stack, rows, columns = index
            own = _whole_rows(
                scales, (*stack, slice(rows.start // height, -(-rows.stop // height)))
            )
            places = torch.arange(rows.start, rows.stop) // height - rows.start // height
            return own.float().index_select(-2, places).view(torch.uint8)[..., columns]

        coded = [key for key, x in self._files.items() if x.dtype == torch.float8_e4m3fn]
        for name in dict.fromkeys([*coded, *self._named("_scale_inv")]):
            values = self._take(name, name, torch.float8_e4m3fn)
            scales = self._take(key := f"{name}_scale_inv", name, torch.float32, *_OTHER_SCALES)
            *stack, outputs, inputs = (1, 1, *values.shape)[-max(2, len(values.shape)) :]
            grid = *stack, -(-outputs // height), -(-inputs // form.block)
            self._require(key, scales, grid, f"{height} by {form.block}")
            shape = *stack, outputs, form.scale_bytes(inputs)
            own = _in_pieces(values.shape, torch.uint8, partial(codes, values))
            each = _in_pieces(shape, torch.uint8, partial(by_row, scales))
            yield name, quantized(form, own, each, False)

    def nf4(self) -> Iterator[tuple[str, Quantized]]:
        """Yield bitsandbytes' matrices, whose blocks run on from one row into the next."""
        for name in self._named(*_NF4_PARTS):
            yield name, self._one_nf4(name)

    def _one_nf4(self, name: str) -> Quantized:
        values, text = self._take(name, name), self._take(name + _NF4_STATE, name, torch.uint8)
        try:
            state = json.loads(text.whole().numpy().tobytes())
            (outputs, inputs), block = map(int, state["shape"]), int(state["blocksize"])
            dtype, blocks = _NF4_DTYPES[state["dtype"]], -(-outputs * inputs // block)
            nesting = int(state.get("nested_blocksize", 0))
            offset = float(state["nested_offset"]) if nesting else 0.0
        except (ValueError, KeyError, TypeError, ZeroDivisionError):
            raise self._refusal(f"has a damaged {name}{_NF4_STATE}; {_WHOLE_MODEL}") from None
        if inputs % 2 or block % 2:
            raise self._refusal(f"has {name} with rows that cut a byte; give the model in bf16.")
        if self._take(f"{name}.quant_map", name).whole().tolist() != list(NF4):
            raise self._refusal(f"has other values in {name}.quant_map than NF4's; {_WHOLE_MODEL}")
        each = values.dtype.itemsize  # FSDP's users have it store the bytes as wider numbers.
        self._require(name, values, (-(-outputs * inputs // (2 * each)), 1), block)
        maxima = self._take(f"{name}.absmax", name, torch.uint8 if nesting else torch.float32)
        self._require(f"{name}.absmax", maxima, (blocks,), block)
        if nesting:
            outer = self._take(key := f"{name}.nested_absmax", name, torch.float32)
            self._require(key, outer, (-(-blocks // nesting),), nesting)
            table = self._take(key := f"{name}.nested_quant_map", name, torch.float32)
            self._require(key, table, (256,), nesting)
        form = Format("nf4", math.gcd(inputs, block), FP32, dtype)

        def codes(rows: slice, columns: slice) -> Tensor:
            start, stop = rows.start * inputs // 2, rows.stop * inputs // 2
            own = values.read((slice(start // each, -(-stop // each)),)).flatten().view(torch.uint8)
            return own[start % each :][: stop - start].view(-1, inputs // 2)[:, columns]

        def scales(rows: slice, columns: slice) -> Tensor:
            places = torch.arange(rows.start * inputs, rows.stop * inputs, form.block) // block
            first = int(places[0])
            own = maxima.read((slice(first, int(places[-1]) + 1),))[places - first]
            if nesting:
                own = table.whole()[own.long()] * outer.whole()[places // nesting] + offset
            return own.view(rows.stop - rows.start, -1).view(torch.uint8)[:, columns]

        own = _in_pieces((outputs, inputs // 2), torch.uint8, codes)
        by_row = _in_pieces((outputs, form.scale_bytes(inputs)), torch.uint8, scales)
        return quantized(form, own, by_row, False)
