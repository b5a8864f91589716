import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import shoal
from shoal import sparse
from shoal.sparse import SGD, Admission, Eviction, Table
from shoal.sparse.storage import memory, snapshot

WHERE = pytest.mark.parametrize("count", [0, 3], ids=["in process", "3 servers"])


def contents(table):
    return {
        i: row
        for ids, rows in table.items()
        for i, row in zip(ids.tolist(), rows.tolist(), strict=True)
    }


def counter(**options):
    """A table whose rows count the pushes of `see`."""
    return Table(1, "constant(0)", SGD(lr=1), name="t", **options)


def see(table, *ids):
    table.push(torch.tensor(ids, dtype=torch.int64), -torch.ones(len(ids), table.dim))


@WHERE
def test_any_bit_pattern_has_its_own_row_and_the_same_one_each_time(servers, count):
    table = Table(4, name="t", servers=servers(count))
    ids = torch.tensor([[0, -1, 2**63 - 1, -(2**63)], [2**32, 2**33, 1, 0]])
    rows = table.pull(ids)
    assert (rows.shape, len(table)) == ((2, 4, 4), 7)
    assert len(rows.flatten(0, 1).unique(dim=0)) == 7
    assert torch.equal(table.pull(ids.view(torch.uint64)), rows)
    assert table.pull(torch.empty(0, 3, dtype=torch.int64)).shape == (0, 3, 4)


REFERENCES = {
    sparse.SGD(0.1): lambda p: torch.optim.SGD(p, 0.1),
    sparse.Adagrad(0.1): lambda p: torch.optim.Adagrad(p, 0.1),
    sparse.Adagrad(0.1, 0.01, 0.5): lambda p: torch.optim.Adagrad(p, 0.1, 0, 0, 0.5, 0.01),
    sparse.Adam(0.1, (0.8, 0.9)): lambda p: torch.optim.Adam(p, 0.1, (0.8, 0.9)),
}


@WHERE
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float64, 1e-12)])
@pytest.mark.parametrize("optimizer", REFERENCES, ids=repr)
def test_optimizer_matches_torch_with_a_parameter_for_each_row(
    servers, count, optimizer, dtype, tolerance
):
    table = Table(19, optimizer=optimizer, dtype=dtype, name="t", servers=servers(count))
    rows = [row.clone().requires_grad_() for row in table.pull(torch.arange(10))]
    reference = REFERENCES[optimizer](rows)
    for _ in range(8):
        ids, grads = torch.randint(10, (9,)), torch.randn(9, 19, dtype=dtype)
        table.push(ids, grads)
        reference.zero_grad()
        torch.stack([rows[i] for i in ids]).backward(grads)
        reference.step()
    torch.testing.assert_close(
        table.pull(torch.arange(10)), torch.stack(rows), rtol=0, atol=tolerance
    )


def test_rowwise_adagrad_and_a_changed_rate_match_the_closed_form():
    table, ids = Table(2, "constant(0)", sparse.RowwiseAdagrad(lr=1.0)), torch.tensor([7])
    table.push(ids, torch.tensor([[1.0, 7.0]]))  # The mean square is 25.
    table.lr = 2.0
    table.push(ids, torch.tensor([[12.0, -12.0]]))  # 25 + 144 is 13 squared.
    assert table.pull(ids)[0].tolist() == pytest.approx([-1 / 5 - 24 / 13, -7 / 5 + 24 / 13])


def test_wide_adagrad_matches_the_closed_form():
    optimizer, ids = sparse.WideAdagrad(lr=1.0, batch=4, penalty=2.0), torch.tensor([7, 7])
    table = Table(2, "constant(0)", optimizer)
    table.push(ids[:1], torch.tensor([[3.0, 0.25]]))  # Summed, 1; over 2 + 1² + 1 occurrence.
    table.push(ids, torch.tensor([[2.0, -0.25]] * 2))  # -2, over 2 + 1² + 2² + 2 occurrences.
    assert table.pull(ids)[0].tolist() == pytest.approx([-1 - 4 / 5, -1 / 4 + 2 / 9])


def test_rows_survive_growth_across_chunks(monkeypatch):
    monkeypatch.setattr(memory, "_CHUNK_BYTES", 1 << 14)
    table, ids = counter(), torch.randperm(600_000) << 20
    for some in ids.split(70_001):
        table.push(some, -(some[:, None] >> 20).float())
    assert len(table) == len(ids)
    assert torch.equal(table.pull(ids)[:, 0].long() << 20, ids)
    assert table.nbytes < len(ids) * (4 + 33)


@given(
    st.lists(st.tuples(st.integers(0, 3000), st.integers(0, 700)), max_size=12), st.integers(1, 4)
)
def test_table_with_eviction_behaves_as_a_dict(runs, max_age):
    table, model = counter(eviction=Eviction(max_age=max_age, every=1)), {}
    for step, (start, length) in enumerate(runs):
        see(table, *range(start, start + length))
        model |= {i: (model.get(i, (0,))[0] + 1, step) for i in range(start, start + length)}
        model = {i: entry for i, entry in model.items() if step - entry[1] < max_age}
    expected = [model.get(i, (0,))[0] for i in range(3700)]
    assert table.pull(torch.arange(3700), read_only=True)[:, 0].tolist() == expected
    assert len(table) == len(model)


@WHERE
def test_concurrent_clients_lose_no_update(servers, count):
    shared = counter(servers=servers(count))

    def client(number):
        table = counter(servers=servers(count)) if count and number % 2 else shared
        for step in range(25):
            see(table, *range(step * 200, step * 200 + 400), -1)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(client, range(4)))
    expected = [100] + [4] * 200 + [8] * 4800 + [4] * 200
    assert shared.pull(torch.arange(-1, 5200))[:, 0].tolist() == expected


@WHERE
def test_id_is_admitted_by_count_and_reads_as_zeros_until_then(servers, count):
    rule = Admission(count=3)
    table = Table(1, "constant(5)", SGD(1), name="t", admission=rule, servers=servers(count))
    see(table, 1, 1, 2)
    assert (table.pull(torch.tensor([1, 2])).tolist(), len(table)) == ([[0], [0]], 0)
    see(table, 1, 2)
    assert contents(table) == {1: [5]}
    see(table, 1, 2)
    assert contents(table) == {1: [6], 2: [5]}


def test_admission_by_probability_counts_occurrences_on_any_number_of_servers(servers):
    admitted = []
    for count in (0, 3):
        table = counter(admission=Admission(probability=0.2), servers=servers(count))
        see(table, *range(5000), *range(5000))
        see(table, *range(5000))
        admitted.append(contents(table))
    assert admitted[0] == admitted[1]
    assert len(admitted[0]) == pytest.approx(5000 * (1 - 0.8**3), abs=120)


@WHERE
@pytest.mark.parametrize("optimizer", [sparse.Adagrad(), sparse.Adam()], ids=repr)
def test_evicted_id_and_its_reused_row_start_afresh(servers, count, optimizer):
    rule = Eviction(max_age=2, every=1)
    table = Table(3, optimizer=optimizer, name="t", eviction=rule, servers=servers(count))
    fresh = Table(3, optimizer=optimizer, name="t")
    see(table, *range(20))
    see(table)
    assert len(table) == 20
    see(table)
    assert len(table) == 0
    for each in (table, fresh):
        see(each, *range(10, 30))
    assert contents(table) == contents(fresh)


def test_eviction_by_decayed_frequency():
    table = counter(eviction=Eviction(min_frequency=0.9, half_life=2, every=1))
    see(table, *[1] * 8, 2)
    see(table, 2)
    lasted = {}
    for step in range(2, 10):
        see(table)
        lasted |= dict.fromkeys(contents(table), step)
    # 8 halves three times by step 6; 1 + 2**-0.5 falls below 0.9 two steps after step 1.
    assert lasted == {1: 6, 2: 2}


@WHERE
def test_memory_limit_evicts_the_longest_unseen(servers, count):
    limit = 600_000
    table = Table(16, name="t", eviction=Eviction(max_bytes=limit), servers=servers(count))
    for step in range(40):
        see(table, -1, *range(step * 300, step * 300 + 300))
        assert len(table) * (128 + 32) <= limit
    kept = contents(table)
    assert len(kept) * (128 + 32) > 0.85 * limit
    assert kept.keys() >= {-1, *range(9600, 12_000)}
    assert table.nbytes < 1.15 * limit


@WHERE
def test_read_only_lookup_changes_neither_rows_nor_ages(servers, count):
    table = counter(eviction=Eviction(max_age=2, every=1), servers=servers(count))
    see(table, 1)
    see(table)
    assert table.pull(torch.tensor([1, 2]), read_only=True).tolist() == [[1], [0]]
    assert contents(table) == {1: [1]}
    see(table)
    assert len(table) == 0


def test_snapshot_is_of_one_moment_through_updates_growth_and_eviction(monkeypatch):
    monkeypatch.setattr(snapshot, "_PAGE_BYTES", 2000)
    table = counter(eviction=Eviction(max_age=3, every=1))
    see(table, *range(2000))
    seen = []
    for step, (ids, rows) in enumerate(table.items()):
        seen += zip(ids.tolist(), rows[:, 0].tolist(), strict=True)
        see(table, *range(0, 2000, 3), *range(2000 + step * 500, 2500 + step * 500))
    assert sorted(seen) == [(i, 1) for i in range(2000)]


@pytest.mark.parametrize("count", [0, 1])
def test_save_under_load_tears_no_row(servers, count, tmp_path):
    table = Table(64, "constant(0)", SGD(1), name="t", servers=servers(count))
    ids, grads, stop = torch.arange(100_000), -torch.ones(100_000, 64), threading.Event()
    table.push(ids, grads)

    def push():
        while not stop.wait(0.001):
            table.push(ids, grads)

    with ThreadPoolExecutor(1) as pool:
        pushing = pool.submit(push)
        try:
            shoal.save(tmp_path / "saved", model=sparse.Embedding(table))
        finally:
            stop.set()
        pushing.result()
    restored = Table(64, optimizer=SGD())
    shoal.load(tmp_path / "saved", model=sparse.Embedding(restored))
    (pushes,) = restored.pull(ids, read_only=True).unique()
    assert 1 <= pushes < table.pull(ids[:1])[0, 0]


@pytest.mark.parametrize(("before", "after"), [(3, 2), (0, 3), (2, 0)])
def test_checkpoint_keeps_state_ages_and_waiting_ids_on_other_servers(
    servers, before, after, tmp_path
):
    def table_on(count):
        rules = {
            "admission": Admission(count=2),
            "eviction": Eviction(max_age=4, min_frequency=0.7, half_life=4, every=1),
        }
        return Table(3, optimizer=sparse.Adam(0.1), name="t", servers=servers(count), **rules)

    steps = torch.randint(100, (10, 40)).tolist()
    unbroken, first, second = table_on(0), table_on(before), table_on(after)
    see(second, -5, -5)
    for number, ids in enumerate(steps):
        if number == 6:
            shoal.save(tmp_path / "saved", model=sparse.Embedding(first))
            shoal.load(tmp_path / "saved", model=sparse.Embedding(second))
        see(first if number < 6 else second, *ids)
        see(unbroken, *ids)
    assert 20 < len(unbroken) < 90
    assert contents(second) == contents(unbroken)


def test_checkpoint_of_another_table_is_refused(tmp_path):
    shoal.save(tmp_path, model=sparse.Embedding(Table(3)))
    for table, phrase in ((Table(4), "dim 3"), (Table(3, optimizer=sparse.Adam()), "adagrad")):
        with pytest.raises(shoal.ShoalError, match=phrase):
            shoal.load(tmp_path, model=sparse.Embedding(table))


def test_deep_copy_is_independent():
    see(table := counter(), 1)
    see(twin := copy.deepcopy(table), 1, 2)
    assert (contents(table), contents(twin)) == ({1: [1]}, {1: [2], 2: [1]})


@pytest.mark.parametrize(
    ("call", "phrase"),
    [
        (lambda: Table(0), "use 1 to"),
        (lambda: Table(2, mode="geo"), "give servers="),
        (lambda: Table(2, optimizer=torch.optim.SGD), "one of shoal.sparse's"),
        (lambda: Table(2).pull(torch.ones(2)), "tensor of int64"),
        (lambda: Table(2).push(torch.arange(3), torch.ones(3, 1)), r"give \(3, 2\)"),
        (lambda: Admission(), "exactly one"),
        (lambda: Eviction(), "has no rule"),
    ],
)
def test_misuse_is_named(call, phrase):
    with pytest.raises(shoal.ShoalError, match=phrase):
        call()
