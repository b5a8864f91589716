import re

import pytest
import torch
from transformers import MixtralConfig, MixtralForCausalLM

import shoal
from shoal.cli.train import specify_command
from shoal.distributed import local
from shoal.distributed.rendezvous import Place
from shoal.training.mfu import MFU
from shoal.training.trainer import Trainer
from tests.runs import TINY_GPT, command, words

UNITS = {"KiB": 2**10, "MiB": 2**20, "GiB": 2**30}


def trainer_of(layout, *options):
    spec = specify_command(
        words(*options, "--device cpu --layout", layout), Place.from_environment()
    )
    return Trainer(spec, shoal.init(layout))


def bytes_in_use(layout, *options):
    def stored(tensors):
        storages = (local(tensor).untyped_storage() for tensor in tensors if tensor is not None)
        return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())

    trainer, used = trainer_of(layout, *options), {}
    parameters = list(trainer.model.parameters())
    trainer.step(1, lambda: used.update(gradients=stored(p.grad for p in parameters)))
    state = (value for each in trainer.optimizer.state.values() for value in each.values())
    return {**used, "weights": stored(parameters), "optimizer state": stored(state)}


@pytest.mark.parametrize("layout", ["dp=2,ep=2", "fsdp=2,tp=2", "pp=2,ep=2", "dp=1"])
def test_memory_is_what_a_run_uses(on, layout, text, tmp_path, capsys):
    options = "gpt", TINY_GPT, "--model.hidden 64 --data", text, "--out", tmp_path / "run"
    command("train", *options, "--dry-run --layout", layout)
    assert not (tmp_path / "run").exists()
    printed = re.findall(r"  (\w[\w ]*?) +([0-9.,]+) (.iB)", capsys.readouterr().out)
    said = {name: float(number.replace(",", "")) * UNITS[unit] for name, number, unit in printed}
    used = max(on(layout, bytes_in_use, layout, *options), key=lambda each: each["weights"])
    assert said == pytest.approx({**used, "total": sum(used.values())}, rel=0.01)


def test_largest_preset_has_mixtrals_parameters_and_needs_no_cluster(text, tmp_path, capsys):
    options = "--preset mixtral-8x7b --layout fsdp=16,ep=8,pp=4 --device cuda --precision bf16"
    command("train gpt --dry-run --seq-len 16", options, "--data", text, "--out", tmp_path)
    with torch.device("meta"):
        total = MixtralForCausalLM(MixtralConfig()).num_parameters()
    active = total - 32 * 6 * 3 * 4096 * 14336
    assert f"{total:,} in total, {active:,} active" in capsys.readouterr().out


def multiplications(layout, *options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(MFU, "_rate", lambda self: 1 / self._mesh.size)
        return trainer_of(layout, *options).step(1)["peak_seconds"]


@pytest.mark.parametrize("layout", ["dp=1", "fsdp=2,ep=2", "tp=2,pp=2"])
def test_share_of_peak_counts_the_products_once(on, layout, text, tmp_path):
    layer = 4 * 16 * 16 + 16 * 16 + 2 * 3 * 16 * 24  # Projections, attention, two experts.
    options = "gpt", TINY_GPT, "--recompute blocks --data", text, "--out", tmp_path
    assert on(layout, multiplications, layout, *options)[0] == 3 * 8 * 16 * (2 * layer + 16 * 300)
