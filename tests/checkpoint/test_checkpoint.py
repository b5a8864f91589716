import json

import pytest
import torch
from torch import nn

import shoal
from shoal.checkpoint import saving
from tests.closeness import assert_tensors_equal
from tests.parallel.test_data_parallel import Model, batch, loss_fn, own


def attempt(layout, steps, load=None, save=None):
    mesh = shoal.init(layout)
    model = shoal.distribute(Model(seed=5 if load else 0, gate="sigmoid"), mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1.0 if load else 0.01)
    if load:
        assert shoal.load(load, model=model, optimizer=optimizer) == {"step": 2}
    for _ in range(steps):
        optimizer.zero_grad()
        shoal.forward_backward(model, own(batch(), mesh), loss_fn)
        optimizer.step()
    if save:
        shoal.save(save, model=model, optimizer=optimizer, extra={"step": steps})
    return shoal.full_state_dict(model)


@pytest.mark.parametrize(
    ("first", "second"), [("ep=4", "dp=1"), ("dp=1", "ep=2"), ("dp=2,ep=2", "ep=4")]
)
def test_weights_and_optimizer_state_survive_a_layout_change(on, tmp_path, first, second):
    on(first, attempt, first, 2, None, tmp_path / "saved")
    assert_tensors_equal(on(second, attempt, second, 2, tmp_path / "saved")[-1], attempt("dp=1", 4))


def wide_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(1024, 1023), nn.BatchNorm1d(1023), nn.Linear(1023, 1))


def save_replicas(layout, folder):
    model = shoal.distribute(wide_model(), mesh := shoal.init(layout))
    model[1].running_mean.fill_(mesh.rank)
    shoal.save(folder, model=model)


@pytest.mark.parametrize("layout", ["dp=2", "dp=4", "dp=2,fsdp=2"])
def test_replicas_share_the_writing_and_buffers_are_the_first_ones(on, tmp_path, layout):
    ranks = len(on(layout, save_replicas, layout, tmp_path / "saved"))
    sizes = [file.stat().st_size for file in tmp_path.glob("saved/*.safetensors")]
    assert sum(sizes) < 1.02 * 2**22 and max(sizes) < 1.4 * 2**22 / ranks
    restored, expected = wide_model(), wide_model().state_dict()
    for tensor in restored.state_dict().values():
        tensor.fill_(7)
    shoal.load(tmp_path / "saved", model=restored)
    torch.testing.assert_close(restored.state_dict(), expected, rtol=0, atol=0)


@pytest.fixture
def saved(tmp_path):
    shoal.save(tmp_path / "saved", model=nn.Linear(3, 2), extra={"first": True})
    return tmp_path / "saved"


def test_complex_values_come_back_and_never_load_into_real_ones(tmp_path):
    original, restored = (nn.Linear(3, 2, dtype=torch.complex128) for _ in range(2))
    shoal.save(tmp_path / "saved", model=original)
    shoal.load(tmp_path / "saved", model=restored)
    assert torch.equal(restored.weight, original.weight)
    with pytest.raises(shoal.ShoalError, match="has a complex weight"):
        shoal.load(tmp_path / "saved", model=nn.Linear(3, 2))


def test_flipped_byte_is_noticed_and_the_model_is_left_alone(saved):
    (file,) = saved.glob("*.safetensors")
    data = file.read_bytes()
    file.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    model = nn.Linear(3, 2)
    before = model.weight.clone()
    with pytest.raises(shoal.ShoalError, match=f"{file.name} fails its checksum"):
        shoal.load(saved, model=model)
    assert torch.equal(model.weight, before)


@pytest.mark.parametrize(
    ("change", "phrase"), [({"version": 99}, "format version 99"), ({"extra": {}}, "is damaged")]
)
def test_changed_manifest_is_refused(saved, change, phrase):
    manifest = saved / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | change))
    with pytest.raises(shoal.ShoalError, match=phrase):
        shoal.load(saved, model=nn.Linear(3, 2))


def test_other_model_is_refused_by_parameter(saved):
    with pytest.raises(shoal.ShoalError, match=r"weight of shape \[2, 3\], and the model \[4, 3\]"):
        shoal.load(saved, model=nn.Linear(3, 4))


def test_failed_overwrite_keeps_the_old_checkpoint_and_a_good_one_replaces_it(saved, monkeypatch):
    def full_disk(*_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(saving, "write_text", full_disk)
        with pytest.raises(shoal.ShoalError, match="No space left"):
            shoal.save(saved, model=nn.Linear(3, 2))
    assert shoal.load(saved, model=nn.Linear(3, 2)) == {"first": True}
    shoal.save(saved, model=nn.Linear(3, 2))
    assert shoal.load(saved, model=nn.Linear(3, 2)) == {}
    assert len(list(saved.glob("*.safetensors"))) == 1
