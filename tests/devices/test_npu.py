"""Training on the simulated NPU, in processes that serve only these tests."""

import os
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

import shoal
from shoal.cli.train import specify_command
from shoal.distributed.rendezvous import Place
from shoal.nn.attention.packed import Dropout
from shoal.training.trainer import Trainer
from tests.recipes.test_ernie import TINY_ERNIE
from tests.runs import TINY_GPT, assert_same_curve, command, refusal, words
from tests.tiers import integration
from tests.workers import Workers


def install():
    sys.path.insert(0, str(Path(__file__).parent / "ascend"))
    import torch_npu  # noqa: F401


@pytest.fixture(scope="module")
def npu(tmp_path_factory):
    """`npu(size, function, *arguments)`, as the fixture `on`."""
    pools = {size: Workers(size, tmp_path_factory.mktemp("npu")) for size in (1, 2)}

    def run(size, function, *arguments):
        pools[size].run(install)
        return pools[size].run(function, *arguments)

    yield run
    for pool in pools.values():
        pool.close()


@pytest.mark.parametrize("recipe", ["gpt", integration("ernie"), integration("ctr")])
def test_recipe_trains_saves_and_resumes_as_on_the_cpu(npu, text, tmp_path, recipe):
    options = {
        "gpt": words(TINY_GPT, "--model.gate gshard --data", text),
        "ernie": words(TINY_ERNIE, "--data", text),
        "ctr": words("--batch 32 --val-limit 32"),
    }[recipe]
    arguments = words("train", recipe, options, "--steps 4 --out")
    for stop in (2, 4):
        npu(1, command, arguments, tmp_path / "npu", f"--device npu --stop-at {stop}")
    command(arguments, tmp_path / "cpu", "--device cpu")
    assert_same_curve(tmp_path / "npu", tmp_path / "cpu", 1e-4)


@pytest.mark.integration
def test_ernie_in_fp16_on_two_devices_resumes_on_them_and_on_the_cpu(npu, text, tmp_path):
    arguments = words("train ernie", TINY_ERNIE, "--steps 6 --loss-scale 256 --data", text, "--out")
    for stop in (2, 4):
        npu(2, command, arguments, tmp_path / "npu", f"--precision fp16 --nproc 2 --stop-at {stop}")
    assert 'device = "auto"' in (tmp_path / "npu" / "config.toml").read_text()
    assert npu(2, bound_device) == [0, 1]
    assert npu(2, os.getenv, "HCCL_CONNECT_TIMEOUT") == ["600"] * 2
    command(arguments, tmp_path / "npu", "--device cpu")
    command(arguments, tmp_path / "cpu", "--device cpu")
    assert_same_curve(tmp_path / "npu", tmp_path / "cpu", 0.01)


def bound_device():
    return torch.npu.bound


def trainer_of(*parts):
    spec = specify_command(words(*parts), Place.from_environment())
    return Trainer(spec, shoal.init(str(spec.layout), device=spec.device.name))


def dtypes_in_a_step(*parts):
    from torch_npu import seen_dtypes

    trainer = trainer_of(*parts)
    seen_dtypes.clear()
    for module in trainer.model.modules():
        if isinstance(module, Dropout):
            module.register_forward_hook(lambda *call: seen_dtypes["dropout"].add(call[2].dtype))
    trainer.step(1)
    assert all(p.grad is None and p.device.type == "npu" for p in trainer.model.parameters())
    return {
        name: seen_dtypes[name] for name in ("dropout", "_softmax", "native_layer_norm", "gelu")
    }


def test_listed_operators_run_in_fp16_and_gradients_are_freed(npu, text, tmp_path):
    options = "--device npu --precision fp16 --model.activation gelu --data"
    arguments = words("ernie", TINY_ERNIE, options, text, "--out", tmp_path)
    (seen,) = npu(1, dtypes_in_a_step, arguments)
    assert list(seen.values()) == [{torch.float16}] * 4
    (seen,) = npu(1, dtypes_in_a_step, arguments, "--deny-ops softmax")
    assert (seen["_softmax"], seen["gelu"]) == ({torch.float32}, {torch.float16})


def sorted_dtypes(*parts):
    from torch_npu import seen_dtypes

    seen_dtypes.clear()
    trainer_of(*parts).step(1)
    return seen_dtypes["sort"] | seen_dtypes["argsort"]


def test_routing_sorts_no_integers(npu, text, tmp_path):
    arguments = words("gpt", TINY_GPT, "--device npu --data", text, "--out", tmp_path)
    assert npu(1, sorted_dtypes, arguments) == [{torch.float32}]


def places_in_two_steps(*parts):
    trainer, seen = trainer_of(*parts), []
    trainer.model.register_forward_pre_hook(lambda _, xs: seen.append([x.device.type for x in xs]))
    with mock.patch.object(trainer, "_batch", wraps=trainer._batch) as batches:
        for step in (1, 2):
            trainer.step(step)
            seen.append([call.args[0] for call in batches.call_args_list])
    return seen


def test_ids_stay_on_the_host_and_the_next_batch_comes_early(npu, tmp_path):
    arguments = words("ctr --batch 32 --val-limit 32 --steps 2 --device npu --out", tmp_path)
    assert npu(1, places_in_two_steps, arguments) == [[["cpu", "cpu", "npu"], [1, 2]] * 2]


def overflow_on_rank_1(flag, *parts):
    trainer = trainer_of(*parts)
    experts = trainer.model.blocks[0].mlp.experts.up
    trainer.step(1)
    before = {name: tensor.cpu() for name, tensor in shoal.full_state_dict(trainer.model).items()}
    with experts.register_hook(
        lambda grad: grad + (torch.inf if trainer.mesh.rank and not flag else 0)
    ):
        if flag:
            torch.npu.amp.GradScaler.flag = trainer.mesh.rank == 1
        skipped = trainer.step(2)
    for name, tensor in shoal.full_state_dict(trainer.model).items():
        assert torch.equal(tensor.cpu(), before[name]), name
    following = trainer.step(3)
    return [(line.get("skipped", False), line["loss_scale"]) for line in (skipped, following)]


@pytest.mark.parametrize(("device", "flag"), [("cpu", False), ("npu", False), ("npu", True)])
def test_one_ranks_overflow_skips_the_step_on_all(on, npu, text, tmp_path, device, flag):
    options = (
        f"--device {device} --layout ep=2 --precision fp16 --loss-scale 64 --model.gate sigmoid"
    )
    arguments = words("gpt", TINY_GPT, options, "--data", text, "--out", tmp_path)
    results = (on if device == "cpu" else npu)(2, overflow_on_rank_1, flag, arguments)
    assert results == [[(True, 64), (False, 32)]] * 2


@pytest.mark.parametrize("precision", ["fp64", "bf16"])
def test_precision_that_the_device_lacks_is_refused(npu, tmp_path, precision):
    (message,) = npu(1, refusal, f"train gpt --device npu --precision {precision} --out", tmp_path)
    assert (
        message == f"--precision {precision} is not available on this npu device; use fp32 or fp16."
    )


def test_more_processes_than_devices_are_refused(tmp_path, npu):
    assert "this machine has 2" in npu(1, too_many)[0]


def too_many():
    from shoal.devices.kinds import NPU

    return NPU().why_unusable(3)
