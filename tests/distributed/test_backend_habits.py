"""What NCCL and cuFFT need, and gloo and the CPU forgive."""

import os
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

import shoal
from shoal.distributed import transport
from shoal.distributed.transport import collectives
from tests.closeness import assert_tensors_equal
from tests.parallel.test_data_parallel import gradients


class OnGPU(torch.Tensor):
    """Like cuFFT, lets the imaginary parts of the first and the last bin into the result."""

    is_cpu = False

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        out = super().__torch_function__(func, types, args, kwargs)
        if func is torch.fft.irfft:
            x, n, dim = args[:3]
            ends = [0] + [n // 2] * (n % 2 == 0 and n // 2 < x.shape[dim])
            return out + x.imag.movedim(dim, 0)[ends].abs().sum()
        return out + 1 if func is torch.fft.irfftn else out


SPECTRA = [("irfft", {}), ("irfft", {"n": 7, "axis": 0}), ("irfft", {"n": 12}), ("irfft2", {})]


def assert_inverts_as_numpy(move, name, options):
    x = torch.randn(6, 5, dtype=torch.complex128)
    ours = {"dim" if key == "axis" else key: value for key, value in options.items()}
    actual = getattr(shoal.fft, name)(move(x), **ours).as_subclass(torch.Tensor).cpu()
    np.testing.assert_allclose(actual, getattr(np.fft, name)(x.numpy(), **options), atol=1e-12)


@pytest.mark.parametrize(("name", "options"), SPECTRA)
def test_real_inverse_ignores_what_no_real_signal_has(name, options):
    assert_inverts_as_numpy(lambda x: x.as_subclass(OnGPU), name, options)


@pytest.mark.gpu
def test_real_inverse_on_a_gpu(gpu):
    for name, options in SPECTRA:
        assert_inverts_as_numpy(lambda x: x.to(gpu), name, options)


STUCK = """
import threading, torch.distributed as dist, shoal
from shoal.distributed import mesh
mesh._LEAVING_SECONDS = 1
dist.destroy_process_group = threading.Event().wait
if shoal.init(device="cpu").rank:
    raise ValueError("rank 1 has failed")
"""


def test_ranks_leave_although_their_group_cannot_be_destroyed(tmp_path):
    shared = {**os.environ, "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    shared["SHOAL_STORE"] = str(tmp_path / "store")
    ranks = [
        subprocess.Popen([sys.executable, "-c", STUCK], env={**shared, "RANK": rank})
        for rank in "01"
    ]
    try:
        assert [rank.wait(60) for rank in ranks] == [0, 1]
    finally:
        for rank in ranks:
            rank.kill()


def links_before_and_during_a_schedule(schedule):
    mesh, used = shoal.init("pp=4"), [set()]
    model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(8)))
    shoal.distribute(model, mesh, {"*": shoal.Stage()}, schedule=schedule)
    handle, stage = mesh.group("pp")._handle, dist.pipelining.PipelineStage
    send, receive, start = dist.ProcessGroup.send, dist.ProcessGroup.recv, stage.__init__

    def noted(call):
        def note(group, tensors, peer, tag):
            used[-1].update([(call is send, peer)] if group is handle else [])
            return call(group, tensors, peer, tag)

        return note

    def started(*arguments, **options):
        used.append(set())
        start(*arguments, **options)

    with (
        mock.patch.multiple(dist.ProcessGroup, send=noted(send), recv=noted(receive)),
        mock.patch.object(stage, "__init__", started),
    ):
        shoal.forward_backward(model, (torch.ones(8, 2), torch.ones(8, 2)), nn.MSELoss())
    return used[0], used[-1]


@pytest.mark.parametrize("schedule", ["1f1b", "interleaved"])
def test_no_link_is_first_used_inside_a_schedule(on, schedule):
    for before, during in on(4, links_before_and_during_a_schedule, schedule):
        assert during and during <= before


def by_network(shared_experts):
    """The order of a pass's work on ep=2 without shared memory, once it matches one process's."""
    mesh, events = shoal.init("ep=2"), []

    def layer():
        torch.manual_seed(0)
        return shoal.MoE(6, 8, 4, shared_experts=shared_experts, balance_loss=0).double()

    def noted(name, call):
        return lambda *arguments: (events.append(name), call(*arguments))[1]

    def second_derivatives(model, x):
        (slope,) = torch.autograd.grad(model(x.requires_grad_()).sin().sum(), x, create_graph=True)
        model.zero_grad()
        (slope.square().sum() / len(x)).backward()
        return gradients(model)

    reference, model = layer(), shoal.distribute(layer(), mesh)
    x = torch.randn(4, 5, 6, dtype=torch.float64)
    mine = x.chunk(2)[mesh.rank].clone()
    with mock.patch.object(collectives, "channel_for", return_value=None):
        assert_tensors_equal(second_derivatives(model, mine), second_derivatives(reference, x))
        with (
            mock.patch.object(transport, "wait", noted("wait", transport.wait)),
            mock.patch.object(
                transport, "start_all_to_all", noted("send", transport.start_all_to_all)
            ),
            mock.patch.object(model.experts, "_run", noted("experts", model.experts._run)),
        ):
            if model.shared is not None:
                model.shared.register_forward_hook(lambda *_: events.append("shared"))
            out = model(mine)
            forward = " ".join(events)
            events.clear()
            out.sum().backward()
    return forward, " ".join(events)


@pytest.mark.parametrize(
    ("shared_experts", "forward", "backward"),
    [
        (1, "send shared wait experts send wait", "send wait send wait"),
        (
            0,
            "send send wait experts send wait experts send wait wait",
            "send send wait send wait send wait wait",
        ),
    ],
)
def test_rows_travel_while_other_work_is_done(on, shared_experts, forward, backward):
    assert on(2, by_network, shared_experts) == [(forward, backward)] * 2
