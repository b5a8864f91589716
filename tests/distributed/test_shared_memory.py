"""Other tests' ranks talk through shared memory. These check its edges, and the way by sockets."""

import os

import pytest
import torch

import shoal
from shoal.distributed.transport import collectives as _transport
from shoal.distributed.transport import shared_memory
from tests.runs import TINY_GPT, assert_same_curve, command


def by_sockets(function, *arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_transport, "channel_for", lambda *_: None)
        return function(*arguments)


def exchange_long_messages():
    mesh, slot = shoal.init(), shared_memory._SLOT_BYTES // 8

    def message(sender, receiver):
        sizes = [0, 1, slot, slot + 1, 3 * slot + 5]
        return torch.arange(sizes[(2 * sender + receiver) % 5]) * 16 + 4 * sender + receiver

    parts = [message(mesh.rank, rank) for rank in range(4)]
    expected = torch.cat([message(rank, mesh.rank) for rank in range(4)])
    for _ in range(3):
        assert shoal.all_to_all(torch.cat(parts), list(map(len, parts))).equal(expected)
    values = torch.arange(9 * slot + 3)
    assert shoal.all_reduce(values * mesh.rank).equal(6 * values)
    assert shoal.all_reduce(values * (mesh.rank - 1), "min").equal(-values)
    assert shoal.all_gather(values + mesh.rank).equal(torch.cat([values + r for r in range(4)]))
    return _transport.shared_channel(values, mesh.group()) is not None


def test_messages_longer_than_a_slot_arrive_whole_either_way(on):
    assert on(4, exchange_long_messages) == [hasattr(os, "memfd_create")] * 4
    assert on(4, by_sockets, exchange_long_messages) == [False] * 4


@pytest.mark.parametrize("layout", ["dp=2,ep=2", "fsdp=2,tp=2", "dp=2,pp=2"])
def test_layout_follows_one_process_by_sockets_too(on, layout, text, tmp_path):
    options = "train gpt", TINY_GPT, "--steps 3 --precision fp64 --data", text, "--out"
    command(*options, tmp_path / "one")
    on(4, by_sockets, command, *options, tmp_path / "four", "--layout", layout)
    assert_same_curve(tmp_path / "four", tmp_path / "one")
