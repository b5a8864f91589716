"""Sizes from a laptop's to Mixtral 8x7B's. `--dry-run` says what each needs."""

from collections.abc import Mapping
from typing import Any

# A micro-batch of each fits an 80 GB GPU, on the layout that the manual names.
_ON_GPUS = {"precision": "bf16", "checkpoint_every": 1000, "eval_every": 1000}

PRESETS: dict[str, dict[str, Any]] = {
    "tiny": {"model": {"hidden": 128, "layers": 2, "heads": 2, "experts": 4}, "seq_len": 128},
    "small": {},
    "base": {
        "model": {"hidden": 768, "layers": 12, "heads": 12, "expert_hidden": 1024},
        "optim": {"lr": 6e-4},
        "vocab_size": 32_000,
        "seq_len": 1024,
        "batch": 512,
        "steps": 20_000,
        "micro_batch": 32,
        **_ON_GPUS,
    },
    "large": {
        "model": {
            "hidden": 2048,
            "layers": 16,
            "heads": 16,
            "qk_norm": True,
            "experts": 64,
            "top_k": 8,
            "expert_hidden": 1024,
            "z_loss": 1e-3,
        },
        "optim": {"lr": 4e-4},
        "vocab_size": 32_000,
        "seq_len": 4096,
        "batch": 1024,
        "steps": 50_000,
        "micro_batch": 2,
        **_ON_GPUS,
    },
    "mixtral-8x7b": {
        "model": {
            "hidden": 4096,
            "layers": 32,
            "heads": 32,
            "kv_heads": 8,
            "expert_hidden": 14_336,
            "rope_base": 1e6,
        },
        "optim": {"lr": 2e-4},
        "vocab_size": 32_000,
        "seq_len": 4096,
        "batch": 1024,
        "steps": 250_000,
        "micro_batch": 1,
        **_ON_GPUS,
    },
}

# What benchmarks/defaults.py finds to learn faster than the options' own defaults.
QUICK_INIT_STD = 0.05
QUICK_OPTIM: dict[str, Any] = {"beta1": 0.8, "beta2": 0.97, "embedding_ratio": 15.0}
QUICK_SCHEDULE: dict[str, Any] = {"schedule": "wsd", "decay_share": 0.6, "final_ratio": 0.0}
_WIDEST_QUICK = 512


def suits_quick_settings(given: Mapping[str, Any]) -> bool:
    """Say whether a new run with these options is like those on which they were measured."""
    is_small = given.get("preset") in (None, "tiny", "small")
    is_tied = given.get("model.style") == "gpt2" or given.get("model.tie_embeddings")
    is_fresh = given.keys().isdisjoint(["init_from", "model.embedding_std"])
    return is_small and is_fresh and not is_tied and given.get("model.hidden", 0) <= _WIDEST_QUICK
