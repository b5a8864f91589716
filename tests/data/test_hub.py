import huggingface_hub.constants
import pytest
import torch

import shoal
from shoal.data import PretrainedModel


@pytest.fixture
def offline(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)


def test_sharded_model_in_the_cache_loads_with_no_network(tmp_path, offline):
    from transformers import GPT2Config, GPT2Model

    root, commit = tmp_path / "models--shoal--tiny", "a" * 40
    model = GPT2Model(GPT2Config(vocab_size=300, n_embd=16, n_layer=1, n_head=2))
    model.save_pretrained(root / "snapshots" / commit, max_shard_size="30KB")
    (root / "refs").mkdir()
    (root / "refs" / "main").write_text(commit)
    weights = {name: part.whole() for name, part in PretrainedModel("shoal/tiny").weights.items()}
    torch.testing.assert_close(weights, model.state_dict(), rtol=0, atol=0)
    with pytest.raises(shoal.ShoalError, match="the hub cannot be reached"):
        PretrainedModel("shoal/absent").has_any("config.json")
    (root / "snapshots" / commit / "model.safetensors.index.json").unlink()
    with pytest.raises(shoal.ShoalError, match="not whole in the cache, and the hub cannot be"):
        _ = PretrainedModel("shoal/tiny").weights
