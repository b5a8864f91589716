"""Builds a model of transformers from its config.json, without weights."""

import json
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from shoal.data import import_transformers
from shoal.errors import ShoalError
from shoal.recipes.lm.quantized import Refusal, published_format, unquantized

_NOISE = re.compile(r"dropout|pdrop|jitter|layerdrop")


def positions_of(settings: Mapping[str, Any]) -> int | None:
    text = {**settings, **(settings.get("text_config") or {})}
    found = text.get("max_position_embeddings", text.get("n_positions"))
    return found if isinstance(found, int) and found > 0 else None


def with_vocabulary(settings: Mapping[str, Any], size: int) -> dict[str, Any]:
    """Return the settings with `size` rows in the embedding, unless that is 0."""
    if size and (text := settings.get("text_config")):
        return {**settings, "text_config": {**text, "vocab_size": size}}
    return {**settings, "vocab_size": size} if size else dict(settings)


def meta_model_of(settings: Mapping[str, Any], refusal: Refusal) -> Any:
    """Build the model on the meta device, unquantized. No code is run but transformers' own."""
    transformers = import_transformers("the lm recipe")
    kind = settings.get("model_type")
    published_format(settings, refusal)
    if kind == "shoal_gpt":
        raise refusal("is a model that transformers lacks; train it with shoal train gpt.")
    if kind not in transformers.CONFIG_MAPPING:
        raise refusal(
            f"is a model of type {kind}, which transformers {transformers.__version__} lacks; "
            "upgrade transformers. Code that comes with a model is never run."
        )
    # An implementation may be the name of code on the hub.
    own = {
        k: v
        for k, v in unquantized(settings).items()
        if "implementation" not in k and k != "auto_map"
    }
    try:
        with tempfile.TemporaryDirectory(prefix="shoal-") as folder:
            Path(folder, "config.json").write_text(json.dumps(own))
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        text = config.get_text_config()
        is_causal = getattr(text, "is_decoder", True) is not False or not hasattr(
            text, "type_vocab_size"
        )
        if (
            type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
            or config.is_encoder_decoder
            or not (is_causal and getattr(text, "is_causal", True))
        ):
            raise refusal(
                f"is a model of type {kind}, which is no causal language model; give one."
            )
        with torch.device("meta"):
            return transformers.AutoModelForCausalLM.from_config(
                config, dtype=torch.float32, trust_remote_code=False, attn_implementation=None
            )
    except ShoalError:
        raise
    except Exception as error:  # Each family checks its config in its own way.
        reason = " ".join(str(error).split())
        raise refusal(f"has a config.json that {kind} refuses ({reason:.300}); check it.") from None


def noise_of(model: Any) -> list[str]:
    """Return the settings by which the model draws from torch's generator in training."""
    settings = model.config.get_text_config().to_dict()
    return [
        f"{name} {value}"
        for name, value in settings.items()
        if _NOISE.search(name) and isinstance(value, float) and value > 0
        if not name.startswith(("summary", "classifier"))  # Of other heads.
    ]


def length_dependent_from(model: Any) -> int | None:
    """Return the length past which rotary frequencies follow a batch's longest sample."""
    config = model.config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    for each in [rope, *(value for value in rope.values() if isinstance(value, dict))]:
        if each.get("rope_type") == "longrope":
            return each.get("original_max_position_embeddings")
    return None
