"""One thread's share of the fused experts: gather, matmuls, activation and scatter.

A route is one token's visit to one expert. Routes are sorted by expert, and a thread takes a run
of them in chunks small enough to stay in the cache between the steps.
"""

from typing import NamedTuple

import numpy as np

from shoal.ops.numba.activations import activate, activate_backward, reorder
from shoal.ops.numba.bfloat import from_bfloat, to_bfloat
from shoal.ops.numba.matmul import Space, Stack, multiply, multiply_stacked
from shoal.ops.numba.runtime import Array, helper, lean_kernel

_CHUNK = 384
_ONE = np.float32(1)


class Weights(NamedTuple):
    """`ExpertWeights` and then `Lora`'s factors, or their gradients.

    What the experts lack is an empty array. Their own matrices are read through `Settings`.
    """

    up: Array
    down: Array
    gate: Array
    up_bias: Array
    down_bias: Array
    in_a: Array
    up_b: Array
    down_a: Array
    down_b: Array
    gate_b: Array


class Settings(NamedTuple):
    formula: Array
    interleaved: bool
    scale: np.float32  # The adapters'.
    flipped: tuple[bool, bool]  # Whether up and down are stored as (E, inputs, outputs).
    matrices: tuple[Stack, Stack, Stack]  # Up, down and gate, as (E, outputs, inputs).
    apart: int  # The width of a separate gate, or 0.


class Routes(NamedTuple):
    starts: Array  # Each expert's first route, and then the number of routes.
    places: Array  # Each route's index in the flattened (tokens, choices).
    tokens: Array  # The row that it reads.
    targets: Array  # The row that it adds to.


class Kept(NamedTuple):
    """The activation's inputs for each route, for the backward pass. At most one has any rows."""

    exact: Array
    rounded: Array  # The bits of bfloat16.


class Room(NamedTuple):
    """A thread's arrays for one chunk."""

    by_hidden: Array
    by_width: Array
    thin: Array
    for_before: Array
    row: Array


def room_for(routes: int, hidden: int, width: int, rank: int, before: int) -> Room:
    rows = min(routes, _CHUNK)
    shapes = (rows, hidden), (2, rows, width), (2, rows, rank), (rows, before), (2 * width,)
    return Room._make([np.empty(shape, np.float32) for shape in shapes])


@lean_kernel
def sort_routes(
    choices: Array, top_k: int, bounds: Array, starts: Array, places: Array, tokens: Array,
    targets: Array,
) -> None:  # fmt: skip
    """Fill the arrays of `Routes` from flat choices, for threads with these `bounds`."""
    for expert in range(len(starts)):
        starts[expert] = 0
    for expert in choices:
        if 0 <= expert < len(starts) - 1:
            starts[expert] += 1
    for expert in range(1, len(starts)):
        starts[expert] += starts[expert - 1]
    for place in range(len(choices) - 1, -1, -1):
        if 0 <= choices[place] < len(starts) - 1:
            starts[choices[place]] -= 1
            places[starts[choices[place]]] = place
    for thread in range(len(bounds) - 1):
        for route in range(bounds[thread], min(bounds[thread + 1], starts[-1])):
            tokens[route], choice = divmod(places[route], top_k)
            slot = thread if len(bounds) - 1 <= top_k else choice
            targets[route] = slot * (len(choices) // top_k) + tokens[route]


@helper
def _chunk_at(starts: Array, first: int, stop: int) -> tuple[int, int]:
    """Return the expert of route `first`, and the end of an even chunk of its routes from there."""
    expert = 0
    while starts[expert + 1] <= first:
        expert += 1
    left = min(stop, starts[expert + 1]) - first
    return expert, first + left // ((left + _CHUNK - 1) // _CHUNK)


@helper
def _gather(source: Array, indices: Array, out: Array) -> None:
    for row in range(len(indices)):
        index = indices[row]
        for column in range(out.shape[1]):
            out[row, column] = source[index, column]


@helper
def _scatter_add(rows: Array, indices: Array, out: Array) -> None:
    for row in range(len(indices)):
        index = indices[row]
        for column in range(out.shape[1]):
            out[index, column] += rows[row, column]


@helper
def _add_scaled(values: Array, scale: np.float32, out: Array) -> None:
    for index in range(len(values)):
        out[index] += scale * values[index]


@helper
def _dot(first: Array, second: Array) -> np.float32:
    total = np.float32(0)
    for index in range(len(first)):
        total += first[index] * second[index]
    return total


@helper
def _keep(row: Array, kept: Kept, route: int) -> None:
    if len(kept.exact):
        for index in range(len(row)):
            kept.exact[route, index] = row[index]
    elif len(kept.rounded):
        for index in range(len(row)):
            kept.rounded[route, index] = to_bfloat(row[index])


@helper
def _widen(bits: Array, out: Array) -> None:
    for index in range(len(out)):
        out[index] = from_bfloat(bits[index])


@helper
def _low_rank(x: Array, factor: Array, scale: np.float32, out: Array, space: Space) -> None:
    """out = scale * x @ factor."""
    multiply(x, factor, out, False, space)
    for row in range(out.shape[0]):
        for column in range(out.shape[1]):
            out[row, column] *= scale


@helper
def _gradient(left: Array, right: Array, stack: Array, slot: int, add: bool, space: Space) -> None:
    """stack[slot] (+)= left.T @ right, unless the stack is empty, as a frozen weight's is."""
    if stack.size:
        multiply(left.T, right, stack[slot], add, space)


@lean_kernel
def forward(
    tokens: Array, weights: Array, routes: Routes, experts: Weights, settings: Settings,
    kept: Kept, out: Array, start: int, stop: int, room: Room, space: Space,
) -> None:  # fmt: skip
    """Add routes `start` to `stop` to `out`."""
    ups, downs, gates = settings.matrices
    rank, apart = experts.in_a.shape[1], settings.apart
    by_hidden, by_width, thin, scratch = room.by_hidden, room.by_width[0], room.thin[0], room.row
    stop = min(stop, routes.starts[-1])
    while start < stop:
        expert, end = _chunk_at(routes.starts, start, stop)
        count, places = end - start, routes.places[start:end]
        rows, inner, low = by_hidden[:count], by_width[:count], thin[:count]
        gate, up = room.for_before[:count, :apart], room.for_before[:count, apart:]
        _gather(tokens, routes.tokens[start:end], rows)
        multiply_stacked(rows, ups, expert, True, up, False, space)
        if apart:
            multiply_stacked(rows, gates, expert, True, gate, False, space)
        if rank:
            _low_rank(rows, experts.in_a[expert].T, settings.scale, low, space)
            multiply(low, experts.up_b[expert].T, up, True, space)
            if apart:
                multiply(low, experts.gate_b[expert].T, gate, True, space)
        for row in range(len(rows)):
            both = room.for_before[row]
            _add_scaled(experts.up_bias[expert], _ONE, both)
            if settings.interleaved:
                reorder(both, False, scratch)
            _keep(both, kept, start + row)
            activate(both, settings.formula, weights[places[row]], inner[row])
        multiply_stacked(inner, downs, expert, True, rows, False, space)
        if rank:
            _low_rank(inner, experts.down_a[expert].T, settings.scale, low, space)
            multiply(low, experts.down_b[expert].T, rows, True, space)
        for row in range(len(rows) if experts.down_bias.size else 0):
            _add_scaled(experts.down_bias[expert], weights[places[row]], rows[row])
        _scatter_add(rows, routes.targets[start:end], out)
        start = end


@lean_kernel
def backward(
    tokens: Array, weights: Array, routes: Routes, experts: Weights, settings: Settings,
    kept: Kept, grad: Array, grad_tokens: Array, grad_weights: Array, grads: Weights,
    spares: Weights, part: int, start: int, stop: int, room: Room, space: Space,
) -> None:  # fmt: skip
    """Compute the gradients. An expert that began before `start` goes to spares[part]."""
    ups, downs, gates = settings.matrices
    rank, apart, scale = experts.in_a.shape[1], settings.apart, settings.scale
    by_hidden, by_width, thin, for_before, scratch = room
    first = start
    while first < stop:
        expert, end = _chunk_at(routes.starts, first, stop)
        into, slot = (spares, part) if routes.starts[expert] < start else (grads, expert)
        add = first > max(start, routes.starts[expert])
        count, places = end - first, routes.places[first:end]
        rows, inner, pull = by_hidden[:count], by_width[0, :count], by_width[1, :count]
        for_gate, for_up = for_before[:count, :apart], for_before[:count, apart:]
        low, for_low = thin[0, :count], thin[1, :count]
        _gather(grad, routes.tokens[first:end], rows)
        multiply_stacked(rows, downs, expert, False, pull, False, space)
        if rank:
            _low_rank(rows, experts.down_b[expert], scale, for_low, space)
            multiply(for_low, experts.down_a[expert], pull, True, space)
        if not add:
            into.up_bias[slot][:] = 0
            into.down_bias[slot][:] = 0
        for row in range(count):
            weight, both = weights[places[row]], for_before[row]
            before = kept.exact[first + row] if len(kept.exact) else scratch[: len(both)]
            if len(kept.rounded):
                _widen(kept.rounded[first + row], before)
            total = activate_backward(before, settings.formula, weight, pull[row], both, inner[row])
            grad_weights[places[row]] = total + _dot(experts.down_bias[expert], rows[row])
            if settings.interleaved:
                reorder(both, True, scratch)
            if into.up_bias.size:
                _add_scaled(both, _ONE, into.up_bias[slot])
            if into.down_bias.size:
                _add_scaled(rows[row], weight, into.down_bias[slot])
        left, right = (inner, rows) if settings.flipped[1] else (rows, inner)
        _gradient(left, right, into.down, slot, add, space)
        if rank:
            _low_rank(inner, experts.down_a[expert].T, scale, low, space)
            _gradient(rows, low, into.down_b, slot, add, space)
            _gradient(for_low, inner, into.down_a, slot, add, space)
        if rank or into.up.size or into.gate.size:
            _gather(tokens, routes.tokens[first:end], rows)
        if settings.flipped[0]:
            _gradient(rows, for_up, into.up, slot, add, space)
        else:
            _gradient(for_up, rows, into.up, slot, add, space)
        _gradient(for_gate, rows, into.gate, slot, add, space)
        if rank:
            _low_rank(rows, experts.in_a[expert].T, scale, low, space)
            _gradient(for_up, low, into.up_b, slot, add, space)
            _gradient(for_gate, low, into.gate_b, slot, add, space)
            _low_rank(for_up, experts.up_b[expert], scale, for_low, space)
            if apart:
                _low_rank(for_gate, experts.gate_b[expert], scale, low, space)
                for row in range(count):
                    _add_scaled(low[row], _ONE, for_low[row])
            _gradient(for_low, rows, into.in_a, slot, add, space)
        multiply_stacked(for_up, ups, expert, False, rows, False, space)
        if apart:
            multiply_stacked(for_gate, gates, expert, False, rows, True, space)
        if rank:
            multiply(for_low, experts.in_a[expert], rows, True, space)
        _scatter_add(rows, routes.targets[first:end], grad_tokens)
        first = end
