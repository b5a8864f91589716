"""The experts' activation and its gradient, for one row of the up projection's outputs.

A gated row holds the gate and then up. `formula` is a `Formula`, as an array.
"""

import numpy as np

from shoal.ops.numba.runtime import Array, helper, lean_kernel
from shoal.ops.numba.vectors import exp

_ZERO, _ONE, _TWO, _THREE = (np.float32(number) for number in range(4))

_Curve = tuple[np.float32, np.float32, np.float32, np.float32]


@lean_kernel
def _curve(x: np.float32, curve: _Curve) -> tuple[np.float32, np.float32]:
    """Return f(x) and its slope."""
    linear, cubic, limit, squared = curve
    cut = limit if x > limit else x
    share = _ONE / (_ONE + exp(-cut * (linear + cubic * cut * cut)))
    value = cut * share
    slope = share + value * (_ONE - share) * (linear + _THREE * cubic * cut * cut)
    positive = _ZERO if cut < _ZERO else cut
    if squared:
        value, slope = positive * positive, _TWO * positive
    return value, _ZERO if x > limit else slope


@lean_kernel
def _kept_within(x: np.float32, limit: np.float32) -> np.float32:
    return limit if x > limit else -limit if x < -limit else x


@helper
def activate(before: Array, formula: Array, weight: np.float32, out: Array) -> None:
    """Write the activation, times the route's weight."""
    curve, limit, shift = (formula[0], formula[1], formula[2], formula[5]), formula[3], formula[4]
    up = before[len(out) :]
    if len(up):
        for index in range(len(out)):
            lifted = _kept_within(up[index], limit) + shift
            out[index] = weight * _curve(before[index], curve)[0] * lifted
    else:
        for index in range(len(out)):
            out[index] = weight * _curve(before[index], curve)[0]


@helper
def activate_backward(
    before: Array, formula: Array, weight: np.float32, pull: Array, grad: Array, inner: Array
) -> np.float32:
    """Write the gradient of `before`, and `inner` again; return the route weight's gradient."""
    curve, limit, shift = (formula[0], formula[1], formula[2], formula[5]), formula[3], formula[4]
    up, for_up, total = before[len(pull) :], grad[len(pull) :], _ZERO
    if len(up):
        for index in range(len(pull)):
            (value, slope), x, incoming = _curve(before[index], curve), up[index], pull[index]
            lifted = _kept_within(x, limit) + shift
            total += incoming * value * lifted
            inner[index] = weight * value * lifted
            grad[index] = weight * incoming * lifted * slope
            for_up[index] = _ZERO if abs(x) > limit else weight * incoming * value
    else:
        for index in range(len(pull)):
            (value, slope), incoming = _curve(before[index], curve), pull[index]
            total += incoming * value
            inner[index] = weight * value
            grad[index] = weight * incoming * slope
    return total


@helper
def reorder(row: Array, interleaves: bool, scratch: Array) -> None:
    """Turn two halves into alternating elements, or the other way round."""
    half = len(row) // 2
    for index in range(len(row)):
        scratch[index] = row[index]
    if interleaves:
        for index in range(half):
            row[2 * index], row[2 * index + 1] = scratch[index], scratch[half + index]
    else:
        for index in range(half):
            row[index], row[half + index] = scratch[2 * index], scratch[2 * index + 1]
