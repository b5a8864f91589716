"""Writes a model as it came: under the same keys, in the same dtypes, with the same config."""

import json
import logging
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import chain
from pathlib import Path

import torch
from torch import Tensor

from shoal.data import PretrainedModel, Stored, write_weights
from shoal.errors import ShoalError
from shoal.recipes.language import Origin
from shoal.recipes.lm._keys import Keys
from shoal.recipes.lm._model import with_vocabulary


def write_model(
    keys: Keys,
    weights: Mapping[str, Stored],
    origin: Origin,
    dtype: torch.dtype | None,
    folder: Path,
) -> None:
    """`dtype` replaces the source's main one. What was wider, like a router's bias, stays."""
    sizes = Counter[str]()
    for name, shape in origin.stored.values():
        sizes[name] += math.prod(shape)
    main: torch.dtype = getattr(torch, sizes.most_common(1)[0][0])

    def cast(key: str, tensor: Tensor) -> tuple[str, Tensor]:
        own: torch.dtype = getattr(torch, origin.stored[key][0])
        if dtype is None or not own.is_floating_point:
            return key, tensor.to(own)
        return key, tensor.to(dtype if own == main else torch.promote_types(own, dtype))

    tensors = chain(keys.files(weights), _untouched(keys.others, origin))
    write_weights((cast(key, tensor) for key, tensor in tensors), folder)
    settings = with_vocabulary(origin.config, origin.vocab_size)
    name = str(dtype or main).removeprefix("torch.")
    settings.pop("auto_map", None)  # It names code that the export lacks.
    settings |= {key: name for key in ("torch_dtype", "dtype") if key in settings} or {
        "dtype": name
    }
    (folder / "config.json").write_text(json.dumps(settings, indent=1))


def _untouched(keys: list[str], origin: Origin) -> Iterator[tuple[str, Tensor]]:
    """What the source has beside the language model, which no checkpoint holds."""
    try:
        files = PretrainedModel(origin.model).weights if keys and origin.model else {}
    except ShoalError:
        files = {}
    if lost := [key for key in keys if key not in files]:
        logging.getLogger("shoal").warning(
            f"The export lacks {len(lost):,} weight(s) that were not trained, such as {lost[0]}, "
            f"since {origin.model} no longer has them"
        )
    return ((key, files[key].whole()) for key in keys if key in files)
