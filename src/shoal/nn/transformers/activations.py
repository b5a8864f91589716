"""Finds out what a family's experts compute between their two matmuls, by trying it."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from shoal.ops import GELU, Activation, Formula, by_formula

Function = Callable[[Tensor], Tensor]

_FAR = 1e4
_POINTS = (*(step / 4 for step in range(-48, 49)), -90.0, 30.0, 700.0)


def activation_of(function: Function, is_gated: bool) -> Activation:
    """Describe a function of the up projection's outputs, with a formula if one gives the same."""
    points = torch.tensor(_POINTS, dtype=torch.float64, device="cpu")
    x, up = torch.cartesian_prod(points, points).T if is_gated else (points, None)
    for interleaved in (False, True)[: 1 + is_gated]:

        def theirs(x: Tensor, up: Tensor | None, axis: int = int(interleaved)) -> Tensor:
            return function((x if up is None else torch.stack([x, up], axis)).view(1, -1))[0]

        expected = theirs(x, up).double()
        for formula in _guesses(theirs, is_gated):
            if torch.allclose(by_formula(formula, x, up), expected, rtol=2e-6, atol=1e-6):
                return Activation(formula, interleaved, function)
    return Activation(None, function=function)


def _guesses(
    theirs: Callable[[Tensor, Tensor | None], Tensor], is_gated: bool
) -> Iterator[Formula]:
    x, up = torch.tensor([[1, 1, 1, _FAR], [0, 0.5, _FAR, 0.5]], dtype=torch.float64, device="cpu")
    at_zero, at_half, far_up, far_gate = theirs(x, up if is_gated else None).tolist()
    at_one, shift, up_limit = at_half, 0.0, math.inf
    if is_gated:
        if not (at_one := 2 * (at_half - at_zero)):
            return
        shift = round(at_zero / at_one, 5)
        up_limit, far_gate = _limit(far_up / at_one - shift), far_gate * at_one / (at_half or 1)
    curves = [Formula(), GELU.formula, Formula(squared=True)]
    curves += [Formula(round(math.log(at_one / (1 - at_one)), 5))] if 0 < at_one < 1 else []
    for curve in filter(None, curves):
        yield curve._replace(up_limit=up_limit, shift=shift)
        # The limit is where the curve reaches what it gave far out.
        limit = torch.tensor(far_gate, dtype=torch.float64, device="cpu")
        for _ in range(20):
            limit = limit * far_gate / by_formula(curve, limit)
        yield curve._replace(gate_limit=float(limit), up_limit=up_limit, shift=shift)


def _limit(reached: float) -> float:
    return math.inf if reached > 0.99 * _FAR else round(reached, 5)
