"""To and from the names and settings of transformers' BERT and ERNIE."""

import json
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, get_args

from torch import Tensor, nn

from shoal.data import PretrainedModel, replacing_model, write_weights
from shoal.errors import ShoalError
from shoal.recipes.ernie.config import Activation, ErnieConfig, ModelConfig
from shoal.recipes.ernie.task import Task

_MODULES = {
    "embedding": "embeddings.word_embeddings",
    "positions": "embeddings.position_embeddings",
    "types": "embeddings.token_type_embeddings",
    "tasks": "embeddings.task_type_embeddings",
    "embedding_norm": "embeddings.LayerNorm",
    "attention.query": "attention.self.query",
    "attention.key": "attention.self.key",
    "attention.value": "attention.self.value",
    "attention.out": "attention.output.dense",
    "attention_norm": "attention.output.LayerNorm",
    "up": "intermediate.dense",
    "down": "output.dense",
    "mlp_norm": "output.LayerNorm",
    "pooler": "pooler.dense",
    "transform": "cls.predictions.transform.dense",
    "transform_norm": "cls.predictions.transform.LayerNorm",
    "head": "cls.predictions",
    "order": "cls.seq_relationship",
    "classifier": "classifier",
}
_SETTINGS = {
    "hidden": "hidden_size",
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "ffn_hidden": "intermediate_size",
    "activation": "hidden_act",
    "dropout": "hidden_dropout_prob",
    "positions": "max_position_embeddings",
    "token_types": "type_vocab_size",
    "norm_eps": "layer_norm_eps",
}
_USUAL: dict[str, Any] = {
    "hidden_act": "gelu",
    "hidden_dropout_prob": 0.1,
    "type_vocab_size": 2,
    "layer_norm_eps": 1e-12,
}
_REQUIRED = {
    "position_embedding_type": "absolute",
    "is_decoder": False,
    "tie_word_embeddings": True,
}
HEADS = {
    **dict.fromkeys(("transform", "transform_norm", "head"), "masked-token head"),
    "pooler": "pooler",
    "order": "sentence-order head",
    "dialogue": "dialogue head",
    "classifier": "head for these labels",
}


def their_name(name: str) -> str | None:
    """Return a parameter's name in transformers' ERNIE, which has no dialogue head."""
    match = re.fullmatch(r"(?:blocks\.(\d+)\.)?(.+)\.(\w+)", name)
    assert match is not None
    if (module := _MODULES.get(match[2])) is None:
        return None
    layer = f"encoder.layer.{match[1]}." if match[1] else ""
    return (
        f"{'' if module.startswith(('cls.', 'classifier')) else 'ernie.'}{layer}{module}.{match[3]}"
    )


def read_config(source: PretrainedModel) -> tuple[ModelConfig, int]:
    """Return the model's shape, and the size of its vocabulary."""
    settings = _USUAL | source.settings
    if (kind := settings.get("model_type")) not in ("bert", "ernie"):
        raise source.refusal(f"is a model of type {kind}; give a BERT or an ERNIE.")
    for name, wanted in _REQUIRED.items():
        if settings.get(name, wanted) not in (wanted, None):
            raise source.refusal(f"has {name} {settings[name]}; give a model with {wanted}.")
    if settings["hidden_act"] not in get_args(Activation):
        raise source.refusal(
            f"has hidden_act {settings['hidden_act']}; give one with relu or gelu."
        )
    try:
        tasks = settings.get("task_type_vocab_size", 3) if settings.get("use_task_id") else 0
        shape = {ours: settings[theirs] for ours, theirs in _SETTINGS.items()}
        return ModelConfig(**shape, task_types=tasks), int(settings["vocab_size"])
    except (KeyError, TypeError, ShoalError) as error:
        raise source.refusal(f"has a config.json that does not fit ({error}); check it.") from None


def weight_readers(
    source: PretrainedModel, model: nn.Module
) -> dict[str, Callable[[tuple[slice, ...]], Tensor]]:
    """Return a reader for each parameter that the source has. Only heads may be missing."""

    def modern(name: str) -> str:
        name = re.sub(r"^(bert\.|ernie\.|(?=embeddings|encoder|pooler))", "ernie.", name)
        return re.sub(r"\.beta$", ".bias", re.sub(r"\.gamma$", ".weight", name))

    stored = {modern(name): name for name in source.weights if not name.startswith("classifier")}
    if decoder_bias := stored.get("cls.predictions.decoder.bias"):
        stored.setdefault("cls.predictions.bias", decoder_bias)
    readers = {}
    for name, parameter in model.named_parameters():
        if (theirs := their_name(name)) in stored:
            readers[name] = source.reader(stored[theirs], parameter.shape)
        elif name.split(".")[0] not in HEADS:
            raise source.refusal(f"lacks the weight {theirs}; give a whole model.")
    return readers


def export(
    options: ErnieConfig,
    task: Task,
    weights: Mapping[str, Tensor],
    folder: Path,
    files: dict[str, Path],
) -> None:
    """Write a folder for transformers, with the source's further `files`."""
    config, tokenizer = options.model, task.tokenizer
    settings = {
        "architectures": [task.architecture],
        "model_type": "ernie",
        **{theirs: getattr(config, ours) for ours, theirs in _SETTINGS.items()},
        "attention_probs_dropout_prob": config.dropout,
        "vocab_size": options.vocab_size,
        "use_task_id": config.task_types > 0,
        "task_type_vocab_size": config.task_types or 3,
        "pad_token_id": tokenizer.pad_id,
        "dtype": "float32",
    }
    if task.names:
        settings["id2label"] = dict(enumerate(task.names))
        settings["label2id"] = {name: number for number, name in enumerate(task.names)}
        tokenizer.kept["model_max_length"] = options.seq_len
    named = ((their_name(name), tensor) for name, tensor in weights.items())
    with replacing_model(folder, others=files) as staging:
        write_weights(((name, tensor.float()) for name, tensor in named if name), staging)
        (staging / "config.json").write_text(json.dumps(settings, indent=1))
        tokenizer.save_beside(files, staging)
