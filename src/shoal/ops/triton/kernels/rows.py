"""A counting sort by blocks of routes, and the sum of each token's rows."""

import triton
import triton.language as tl

from shoal.ops.triton.kernels.tiles import within


@triton.jit(do_not_specialize=["routes", "blocks"])
def rank_routes(
    choices: tl.tensor, ranks: tl.tensor, counts: tl.tensor,
    routes: int, blocks: int, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Write each route's rank in its block and expert, and after a zero, (E, blocks) counts."""
    block, steps = tl.program_id(0), tl.arange(0, BLOCK)
    route = block * BLOCK + steps
    expert = tl.load(choices + route, route < routes, -1).to(tl.int32)
    alike = (expert[:, None] == expert[None, :]).to(tl.int32)
    rank = tl.sum(tl.where(steps[None, :] < steps[:, None], alike, 0), 1)
    tl.store(ranks + route, rank, route < routes)
    tl.store(counts + 1 + expert * blocks + block, tl.sum(alike, 1), (expert >= 0) & (rank == 0))


@triton.jit(do_not_specialize=["routes", "blocks"])
def place_routes(
    choices: tl.tensor, starts: tl.tensor, places: tl.tensor, order: tl.tensor,
    routes: int, blocks: int, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Turn the ranks in `places` into rows. `starts` is the running total of the counts."""
    route = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    expert = tl.load(choices + route, route < routes, -1).to(tl.int32)
    chosen, cell = expert >= 0, expert * blocks + tl.program_id(0)
    row = tl.load(starts + cell, chosen) + tl.load(places + route, chosen)
    tl.store(places + route, tl.where(chosen, row, -1), route < routes)
    tl.store(order + row, route, chosen)


@triton.jit(do_not_specialize=["count"])
def sum_rows(
    rows: tl.tensor, places: tl.tensor, out: tl.tensor,
    count: int, PLACES: tl.constexpr, WIDTH: tl.constexpr, M: tl.constexpr, N: tl.constexpr,
) -> None:  # fmt: skip
    tokens = (tl.program_id(0) * M + tl.arange(0, M)).to(tl.int64)[:, None]
    columns = tl.program_id(1) * N + tl.arange(0, N)[None, :]
    inside, total = within(columns, WIDTH, N), tl.zeros((M, N), tl.float32)
    for place in range(PLACES):
        row = tl.load(places + tokens * PLACES + place, tokens < count, -1).to(tl.int64)
        total += tl.load(rows + row * WIDTH + columns, inside & (row >= 0), 0.0).to(tl.float32)
    tl.store(out + tokens * WIDTH + columns, total, inside & (tokens < count))


@triton.jit(do_not_specialize=["experts", "blocks"])
def list_tiles(
    starts: tl.tensor, bounds: tl.tensor, tiles: tl.tensor,
    experts: int, blocks: int, EXPERTS: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Write an expert's bounds, and its share of `Routes.tiles`."""
    expert, each = tl.program_id(0), tl.arange(0, EXPERTS)
    firsts = tl.load(starts + each * blocks, each < expert, 0)
    done = tl.sum(tl.cdiv(tl.load(starts + (each + 1) * blocks, each < expert, 0) - firsts, ROWS))
    first, end = tl.load(starts + expert * blocks), tl.load(starts + (expert + 1) * blocks)
    count = tl.cdiv(end - first, ROWS)
    for start in range(0, count, EXPERTS):
        own = start + each
        tl.store(tiles + 1 + 2 * (done + own), expert, own < count)
        tl.store(tiles + 2 + 2 * (done + own), first + own * ROWS, own < count)
    tl.store(bounds + expert, first)
    tl.store(bounds + experts, end, expert == experts - 1)
    tl.store(tiles, done + count, expert == experts - 1)
