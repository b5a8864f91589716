"""Writes a model as it came: under the same keys, in the same dtypes, with the same config.

What came quantized is written decoded.
"""

import json
import math
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

import torch

from shoal.data import Stored, write_weights
from shoal.recipes.language import Origin, Rounding
from shoal.recipes.lm.keys import Keys
from shoal.recipes.lm.model import with_vocabulary
from shoal.recipes.lm.quantized import unquantized


def write_model(
    keys: Keys,
    weights: Mapping[str, Stored],
    origin: Origin,
    dtype: torch.dtype | None,
    rounding: Rounding,
    folder: Path,
) -> None:
    """Write the model, with `dtype` for its main one.

    What was wider, like a router's bias, stays.
    """
    sizes = Counter[str]()
    for name, shape in origin.stored.values():
        sizes[name] += math.prod(shape)
    main: torch.dtype = getattr(torch, sizes.most_common(1)[0][0])

    def dtype_of(key: str) -> torch.dtype:
        own: torch.dtype = getattr(torch, origin.stored[key][0])
        if dtype is None or not own.is_floating_point:
            return own
        return dtype if own == main else torch.promote_types(own, dtype)

    has_half_precision = any(dtype_of(key).itemsize == 2 for key in origin.stored)
    write_weights(
        rounding.cast(weights, keys.files, dtype_of, has_half_precision, keys.tied()), folder
    )
    settings = with_vocabulary(unquantized(origin.config), origin.vocab_size)
    name = str(dtype or main).removeprefix("torch.")
    settings.pop("auto_map", None)  # The run was of transformers' own code, and not of that.
    settings |= {key: name for key in ("torch_dtype", "dtype") if key in settings} or {
        "dtype": name
    }
    (folder / "config.json").write_text(json.dumps(settings, indent=1))
