"""One thread's share of the fused experts: gather, products, activation and scatter.

A route is one token's visit to one expert. Routes are sorted by expert, and a thread takes a run
of them in chunks small enough to stay in the cache between the steps.
"""

import math
from typing import NamedTuple

import numpy as np

from shoal.ops.numba._matmul import Space, multiply
from shoal.ops.numba._runtime import Array, kernel
from shoal.ops.numba._vectors import exp

_CHUNK = 384
_ONE = np.float32(1)
# The tanh form of GELU is x * sigmoid(x * (_LINEAR + _CUBIC * x**2)).
_LINEAR = np.float32(2 * math.sqrt(2 / math.pi))
_CUBIC = np.float32(_LINEAR * 0.044715)


class Weights(NamedTuple):
    """As `ExpertWeights`, with empty arrays for what the experts lack."""

    up: Array
    down: Array
    gate: Array
    up_bias: Array
    down_bias: Array
    in_a: Array
    up_b: Array
    gate_b: Array
    down_a: Array
    down_b: Array


class Routes(NamedTuple):
    starts: Array  # Each expert's first route, and then the number of routes.
    places: Array  # Each route's index in the flattened (tokens, choices).
    tokens: Array  # The row that it reads.
    targets: Array  # The row that it adds to.


@kernel
def _chunk_at(starts: Array, first: int, stop: int) -> tuple[int, int]:
    """The expert of route `first`, and the end of an even chunk of its routes from there."""
    expert = 0
    while starts[expert + 1] <= first:
        expert += 1
    left = min(stop, starts[expert + 1]) - first
    return expert, first + left // ((left + _CHUNK - 1) // _CHUNK)


@kernel
def _gather(source: Array, indices: Array, out: Array) -> None:
    for row in range(len(indices)):
        index = indices[row]
        for column in range(out.shape[1]):
            out[row, column] = source[index, column]


@kernel
def _scatter_add(rows: Array, indices: Array, out: Array) -> None:
    for row in range(len(indices)):
        index = indices[row]
        for column in range(out.shape[1]):
            out[index, column] += rows[row, column]


@kernel
def _add_scaled(values: Array, scale: np.float32, out: Array) -> None:
    for index in range(len(values)):
        out[index] += scale * values[index]


@kernel
def _dot(first: Array, second: Array) -> np.float32:
    total = np.float32(0)
    for index in range(len(first)):
        total += first[index] * second[index]
    return total


@kernel
def _swiglu(up: Array, gate: Array, weight: np.float32, out: Array) -> None:
    for index in range(len(up)):
        out[index] = weight * up[index] * gate[index] / (_ONE + exp(-gate[index]))


@kernel
def _gelu(up: Array, weight: np.float32, out: Array) -> None:
    for index in range(len(up)):
        x = up[index]
        out[index] = weight * x / (_ONE + exp(-x * (_LINEAR + _CUBIC * x * x)))


@kernel
def _swiglu_backward(
    up: Array, gate: Array, weight: np.float32, grad: Array, grad_gate: Array, inner: Array
) -> np.float32:
    """Turn `grad` into that of `up`, redo the weighted activation; return the weight's gradient."""
    total = np.float32(0)
    for index in range(len(up)):
        x, value, incoming = gate[index], up[index], grad[index]
        sigmoid = _ONE / (_ONE + exp(-x))
        silu = x * sigmoid
        total += incoming * silu * value
        inner[index] = weight * silu * value
        grad[index] = weight * incoming * silu
        grad_gate[index] = weight * incoming * value * (sigmoid + silu * (_ONE - sigmoid))
    return total


@kernel
def _gelu_backward(up: Array, weight: np.float32, grad: Array, inner: Array) -> np.float32:
    """As `_swiglu_backward`."""
    total = np.float32(0)
    for index in range(len(up)):
        x, incoming = up[index], grad[index]
        sigmoid = _ONE / (_ONE + exp(-x * (_LINEAR + _CUBIC * x * x)))
        gelu, slope = x * sigmoid, _LINEAR + np.float32(3) * _CUBIC * x * x
        total += incoming * gelu
        inner[index] = weight * gelu
        grad[index] = weight * incoming * (sigmoid + gelu * (_ONE - sigmoid) * slope)
    return total


@kernel
def _gradient(left: Array, right: Array, stack: Array, slot: int, add: bool, space: Space) -> None:
    """stack[slot] (+)= left.T @ right, unless the stack is empty, as a frozen weight's is."""
    if stack.size:
        multiply(left.T, right, stack[slot], add, space)


@kernel
def forward(
    tokens: Array, weights: Array, routes: Routes, experts: Weights, before: Array,
    out: Array, start: int, stop: int, space: Space,
) -> None:  # fmt: skip
    """Add routes `start` to `stop` to `out`, keeping the activation's inputs in `before`."""
    width, hidden = experts.up.shape[1:]
    gated = len(before) == 2
    wide, narrow = np.empty((_CHUNK, width), np.float32), np.empty((_CHUNK, hidden), np.float32)
    rank = experts.in_a.shape[1]
    thin = np.empty((_CHUNK, rank), np.float32)
    while start < stop:
        expert, end = _chunk_at(routes.starts, start, stop)
        places, rows, inner = routes.places[start:end], narrow[: end - start], wide[: end - start]
        up, gate = before[0, start:end], before[-1, start:end]
        _gather(tokens, routes.tokens[start:end], rows)
        multiply(rows, experts.up[expert].T, up, False, space)
        if gated:
            multiply(rows, experts.gate[expert].T, gate, False, space)
        if rank:
            low = thin[: end - start]
            multiply(rows, experts.in_a[expert].T, low, False, space)
            multiply(low, experts.up_b[expert].T, up, True, space)
            if gated:
                multiply(low, experts.gate_b[expert].T, gate, True, space)
        for row in range(len(rows)):
            if gated:
                _swiglu(up[row], gate[row], weights[places[row]], inner[row])
            else:
                _add_scaled(experts.up_bias[expert], _ONE, up[row])
                _gelu(up[row], weights[places[row]], inner[row])
        multiply(inner, experts.down[expert].T, rows, False, space)
        if rank:
            low = thin[: end - start]
            multiply(inner, experts.down_a[expert].T, low, False, space)
            multiply(low, experts.down_b[expert].T, rows, True, space)
        if not gated:
            for row in range(len(rows)):
                _add_scaled(experts.down_bias[expert], weights[places[row]], rows[row])
        _scatter_add(rows, routes.targets[start:end], out)
        start = end


@kernel
def backward(
    tokens: Array, weights: Array, routes: Routes, experts: Weights, before: Array, grad: Array,
    grad_tokens: Array, grad_weights: Array, grads: Weights, spares: Weights,
    part: int, start: int, stop: int, space: Space,
) -> None:  # fmt: skip
    """The gradients of `forward`. An expert that began before `start` goes to spares[part]."""
    width, hidden = experts.up.shape[1:]
    gated = len(before) == 2
    wide, narrow = np.empty((3, _CHUNK, width), np.float32), np.empty((_CHUNK, hidden), np.float32)
    rank = experts.in_a.shape[1]
    thin = np.empty((2, _CHUNK, rank), np.float32)
    first = start
    while first < stop:
        expert, end = _chunk_at(routes.starts, first, stop)
        into, slot = (spares, part) if routes.starts[expert] < start else (grads, expert)
        add = first > max(start, routes.starts[expert])
        count, places = end - first, routes.places[first:end]
        rows, inner = narrow[:count], wide[0, :count]
        for_up, for_gate = wide[1, :count], wide[2, :count]
        up, gate = before[0, first:end], before[-1, first:end]
        _gather(grad, routes.tokens[first:end], rows)
        multiply(rows, experts.down[expert], for_up, False, space)
        low, for_low = thin[0, :count], thin[1, :count]
        if rank:
            multiply(rows, experts.down_b[expert], for_low, False, space)
            multiply(for_low, experts.down_a[expert], for_up, True, space)
        if not add:
            into.up_bias[slot][:] = 0
            into.down_bias[slot][:] = 0
        for row in range(count):
            weight = weights[places[row]]
            if gated:
                total = _swiglu_backward(
                    up[row], gate[row], weight, for_up[row], for_gate[row], inner[row]
                )
            else:
                total = _gelu_backward(up[row], weight, for_up[row], inner[row])
                total += _dot(experts.down_bias[expert], rows[row])
                _add_scaled(for_up[row], _ONE, into.up_bias[slot])
                _add_scaled(rows[row], weight, into.down_bias[slot])
            grad_weights[places[row]] = total
        _gradient(rows, inner, into.down, slot, add, space)
        if rank:
            multiply(inner, experts.down_a[expert].T, low, False, space)
            _gradient(rows, low, into.down_b, slot, add, space)
            _gradient(for_low, inner, into.down_a, slot, add, space)
        if rank or into.up.size or into.gate.size:
            _gather(tokens, routes.tokens[first:end], rows)
        _gradient(for_up, rows, into.up, slot, add, space)
        _gradient(for_gate, rows, into.gate, slot, add, space)
        if rank:
            multiply(rows, experts.in_a[expert].T, low, False, space)
            _gradient(for_up, low, into.up_b, slot, add, space)
            _gradient(for_gate, low, into.gate_b, slot, add, space)
            multiply(for_up, experts.up_b[expert], for_low, False, space)
            if gated:
                multiply(for_gate, experts.gate_b[expert], for_low, True, space)
            _gradient(for_low, rows, into.in_a, slot, add, space)
        if gated:
            multiply(for_gate, experts.gate[expert], rows, False, space)
        multiply(for_up, experts.up[expert], rows, gated, space)
        if rank:
            multiply(for_low, experts.in_a[expert], rows, True, space)
        _scatter_add(rows, routes.targets[first:end], grad_tokens)
        first = end
