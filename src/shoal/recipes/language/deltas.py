"""What adapters add to the weights of a model."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from shoal.data import Index, Stored
from shoal.nn import adapter_of
from shoal.nn.moe import GroupedExperts
from shoal.recipes.language.tokens import NewRows, TokenRows, new_rows_of

_FACTORS = {"up": ("in_a", "up_b"), "gate": ("in_a", "gate_b"), "down": ("down_a", "down_b")}


@dataclass(frozen=True)
class Delta:
    """scale * b @ a, for a (..., rank, inputs) and b (..., outputs, rank)."""

    a: Tensor
    b: Tensor
    scale: float
    is_transposed: bool = False
    """Whether the weight is stored as (..., inputs, outputs)."""
    is_of_linear: bool = True
    """Whether a matrix is that of a linear layer, which a router's is not."""

    @property
    def shape(self) -> torch.Size:
        sizes = self.b.shape[-2], self.a.shape[-1]
        return torch.Size([*self.a.shape[:-2], *sizes[:: -1 if self.is_transposed else 1]])

    def added_to(self, weight: Stored) -> Stored:
        dtype = torch.promote_types(torch.promote_types(weight.dtype, self.a.dtype), torch.float32)
        left, right = (self.a.mT, self.b.mT) if self.is_transposed else (self.b, self.a)

        def read(index: Index) -> Tensor:
            *stack, rows, columns = index
            some = left[(*stack, rows)].to(dtype) @ right[(*stack, slice(None), columns)].to(dtype)
            return some.mul_(self.scale).add_(weight.read(index))

        base, earlier = Merged.apart(weight)
        return Merged(weight.shape, dtype, read, base, (*earlier, self))


@dataclass(frozen=True)
class Merged(Stored):
    """A weight that reads as its `base` with the `deltas` added."""

    base: Stored
    deltas: tuple[Delta, ...]

    @staticmethod
    def apart(weight: Stored) -> tuple[Stored, tuple[Delta, ...]]:
        """Return any weight's base, and its deltas."""
        return (weight.base, weight.deltas) if isinstance(weight, Merged) else (weight, ())


Deltas = dict[str, Delta | NewRows]


def factor_names(layer: nn.Module) -> dict[str, tuple[str, str]]:
    """Return each of a layer's matrices, with the names of an adapter's factors for it."""
    if isinstance(layer, GroupedExperts):
        return {weight: _FACTORS[role] for role, weight in layer.matrix_names().items()}
    return {"weight": ("a", "b")}


def deltas_of(model: nn.Module, saved: Mapping[str, Tensor]) -> Deltas:
    """Return the saved adapters by the name of the weight. `model` gives only the shapes."""
    deltas: Deltas = {**new_rows_of(model, saved)}
    for name, layer in model.named_modules():
        if (adapter := adapter_of(layer)) is None or isinstance(adapter, TokenRows):
            continue
        is_transposed = getattr(layer, "is_transposed", not isinstance(layer, nn.Linear))
        for weight, factors in factor_names(layer).items():
            a, b = (saved[f"{name}.lora.{factor}"] for factor in factors)
            deltas[f"{name}.{weight}"] = Delta(a, b, adapter.scale, is_transposed)
    return deltas


def one_after_another(earlier: Deltas, later: Deltas) -> Deltas | None:
    """Return deltas that add both, in which ranks add up; or None if there are no such."""
    both = later | {name: delta for name, delta in earlier.items() if name not in later}
    for name in earlier.keys() & later.keys():
        match earlier[name], later[name]:
            case Delta() as first, Delta() as second:
                b = torch.cat([first.scale * first.b, second.scale * second.b], -1)
                both[name] = replace(second, a=torch.cat([first.a, second.a], -2), b=b, scale=1.0)
            case NewRows() as old, NewRows() as new:
                rows = dict(zip([*old.ids, *new.ids], [*old.values, *new.values], strict=True))
                ids = sorted(rows)
                both[name] = NewRows(ids, torch.stack([rows[token] for token in ids]))
            case _:
                return None
    return both
