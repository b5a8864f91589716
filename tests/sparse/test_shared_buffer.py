import os

import pytest
import torch

import shoal
from shoal.sparse.service import shared_buffer
from shoal.sparse.service.shared_buffer import REQUEST, SharedBuffer, attach

pytestmark = pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="Python has no memfd here")


@pytest.mark.parametrize("switch", ["1", "0"])
def test_server_gives_a_local_tables_rows_with_and_without_it(servers, switch, monkeypatch):
    monkeypatch.setenv("SHOAL_SHARED_MEMORY", switch)
    where = servers(1)
    tables = [shoal.sparse.Table(1024, name="t", servers=each) for each in (where, None)]
    for count in (5, shared_buffer._HALF_BYTES // 4096 + 1, 7):
        ids, grads = torch.arange(count), torch.randn(count, 1024)
        for table in tables:
            table.push(ids, grads)
        assert tables[0].pull(ids).equal(tables[1].pull(ids))
    assert bool(where._connections[0]._buffers) == (switch == "1")


def test_only_a_sealed_buffer_with_the_right_secret_is_opened(tmp_path):
    buffer = SharedBuffer.make()
    pid, file, secret = buffer.ticket
    assert attach(pid, file, secret) is not None
    assert attach(pid, file, "another") is None
    with (tmp_path / "plain").open("wb") as plain:
        assert attach(pid, plain.fileno(), secret) is None
    with open(os.memfd_create("shoal-unsealed"), "wb") as unsealed:
        unsealed.truncate(2 * shared_buffer._HALF_BYTES)
        assert attach(pid, unsealed.fileno(), "unsealed") is None


@pytest.mark.parametrize(
    "places",
    [
        {"id": ("O", [1], 0)},
        {"id": ("<i8", [2**40], 0)},
        {"id": ("<i8", [1], -8)},
        {"id": ("<i8", [1], 0), "count": ("<i4", [2], 64)},
    ],
)
def test_places_outside_the_buffer_or_of_objects_are_refused(places):
    with pytest.raises((ValueError, TypeError)):
        SharedBuffer.make().get(places, REQUEST)
