"""How a model of transformers splits on `tp`, as its config says, and whether it can on `pp`."""

import copy
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shoal.compat import buffer_slots, parameter_slots
from shoal.distributed import Layout, tensors_in
from shoal.errors import ShoalError, _one_of
from shoal.nn.transformers import blocks_of
from shoal.parallel import Columns, Rows, SplitPlan, Stage
from shoal.subclass import extend

_STYLES: dict[str, Columns | Rows] = {
    "colwise": Columns(),
    **dict.fromkeys(("colwise_gather_output", "colwise_rep"), Columns(gather=True)),
    **dict.fromkeys(("rowwise", "rowwise_split_input", "rowwise_rep"), Rows()),
}
# Shoal finds by itself what comes in between Columns and Rows, and sums its gradient.
_BETWEEN = ("replicated_with_grad_allreduce", "mla_kv_a_proj")
_HEADS = ("num_heads", "num_attention_heads", "num_key_value_heads")


def _name_of(model: nn.Module, module: nn.Module) -> str:
    return next(name for name, each in model.named_modules() if each is module)


def _tensor_plan(model: Any) -> dict[str, Columns | Rows]:
    """Translate the config's plan. Beside a style that Shoal lacks, outputs are gathered."""
    decoder = model.get_decoder()
    given = getattr(decoder.config, "base_model_tp_plan", None) or {}
    patterns = {re.escape(p).replace(r"\*", "[^.]+"): style for p, style in given.items()}
    plan, whole, prefix = dict[str, Columns | Rows](), set(), _name_of(model, decoder)
    for name, module in decoder.named_modules():
        style = next((s for pattern, s in patterns.items() if re.fullmatch(pattern, name)), None)
        name = f"{prefix}.{name}".strip(".")
        if style in _STYLES and type(module) is nn.Linear:
            plan[name] = _STYLES[style]
        elif style is not None and style not in _BETWEEN:
            whole.add(name if next(module.children(), None) else name.rpartition(".")[0])
    return {
        name: Columns(gather=True)
        if style == Columns() and name.rpartition(".")[0] in whole
        else style
        for name, style in plan.items()
    }


def split_plan(model: Any) -> SplitPlan:
    plan: dict[str, Any] = {**_tensor_plan(model), **dict.fromkeys(blocks_of(model), Stage())}
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    splits = type(embedding) is nn.Embedding, type(head) is nn.Linear
    if embedding.weight is head.weight:
        splits = all(splits), all(splits)
    if isinstance(embedding, nn.Embedding):
        plan[_name_of(model, embedding)] = (Stage(0), *[Rows()] * splits[0])
    plan[_name_of(model, head)] = (Stage(-1), *[Columns(gather=True)] * splits[1])
    return plan


def require_whole_heads(model: Any, plan: SplitPlan, layout: Layout) -> None:
    counts = set()
    for name in (name for name, style in plan.items() if style == Columns()):
        parent, layer = model.get_submodule(name.rpartition(".")[0]), model.get_submodule(name)
        if hasattr(parent, "head_dim") or "Attention" in type(parent).__name__:
            own = {
                getattr(parent, each)
                for each in _HEADS
                if isinstance(getattr(parent, each, None), int)
            }
            size = getattr(parent, "head_dim", 0)
            counts |= own or {layer.out_features // size if size else 1}
            if own and size and layer.out_features < size * min(own):
                # A gate with one output for each head is narrower than a head.
                counts.add(layer.out_features // size or layer.out_features)
    if uneven := sorted(count for count in counts if count % layout.tp):
        sizes = [size for size in range(1, uneven[0] + 1) if all(c % size == 0 for c in counts)]
        raise ShoalError(
            f"tp={layout.tp} cannot split the {uneven[0]} heads of {type(model).__name__}; use "
            f"tp={_one_of(sizes)}."
        )


class _NoChain(Exception):
    """Says what else passes between the layers."""


class _StandIn(nn.Module):
    """Mixed into a layer of a meta model, to run a function in its place."""

    stand_in: Callable[..., Tensor]

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        return self.stand_in(*args, **kwargs)


def _is_container(x: object) -> bool:
    return isinstance(x, Mapping) or (hasattr(x, "__setitem__") and not isinstance(x, Tensor))


@torch.no_grad()
def obstacle_to_stages(meta_model: Any) -> str | None:
    """Say why the layers are no chain in which each takes only what the one before it gave.

    The model's own forward pass is run with stand-ins for its layers. One at a time gives NaN,
    which may reach nothing but the next one's first argument.
    """
    model = copy.deepcopy(meta_model).eval()
    blocks, embedding = blocks_of(model), model.get_input_embeddings()
    chain = [embedding, *blocks.values(), model.get_output_embeddings()]
    for module in model.modules():
        for slots in (parameter_slots(module), buffer_slots(module)):
            ones = {
                n: torch.ones((), dtype=x.dtype).expand(x.shape)
                for n, x in slots.items()
                if x is not None
            }
            slots.update(ones)
    tokens, calls = torch.zeros(1, 3, dtype=torch.int64), list[int]()

    def stand_in(source: int, number: int, *args: Any, **kwargs: Any) -> Tensor:
        calls.append(number)
        if not args or not isinstance(args[0], Tensor) or calls != list(range(number + 1)):
            raise _NoChain("its layers are not each called once, in order")
        rest = [*args[1:], *kwargs.values()]
        if any(map(_is_container, rest)) or any(
            x.isnan().any() for x in tensors_in([rest, args[:1] * (number != source + 1)])
        ):
            raise _NoChain("its layers pass each other more than the hidden states")
        shape = (*args[0].shape, embedding.weight.shape[1]) if number == 0 else args[0].shape
        if number and len(shape) < 3:
            raise _NoChain("its layers return more than the hidden states")
        if number == len(chain) - 1:
            raise StopIteration
        return torch.full(shape, torch.nan if number == source else 0.0)

    for source in range(len(chain) - 1):
        for number, module in enumerate(chain):
            extend(module, _StandIn)
            module.stand_in = partial(stand_in, source, number)
        calls.clear()
        try:
            model(input_ids=tokens, use_cache=False)
        except StopIteration:
            continue
        except _NoChain as obstacle:
            return str(obstacle)
        except (ValueError, TypeError, RuntimeError, IndexError, AttributeError, KeyError):
            return "its layers return more than the hidden states"
        return "it does not call its head"
    return None
