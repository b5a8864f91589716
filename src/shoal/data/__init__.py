"""Users' files, the cache, and the order of samples."""

from typing import TYPE_CHECKING

from shoal.data.cache import cached, stamps
from shoal.data.datasets import is_on_hub, pinned_dataset, saved_splits, write_dataset
from shoal.data.decoding import open_text, read_text, require_text
from shoal.data.digests import (
    checksum,
    checksum_in,
    file_digest,
    json_digest,
    known_digest,
    link_files,
)
from shoal.data.files import existing_files, files_in, plain_suffix
from shoal.data.hub import (
    ADAPTER,
    PretrainedModel,
    digest_of_files,
    import_transformers,
    is_hub_name,
)
from shoal.data.model_folder import (
    ADAPTER_WEIGHTS,
    GENERATION,
    copy_files,
    exported_files,
    kept_files,
    replacing_model,
    tokenizer_files,
    write_weights,
)
from shoal.data.npz import UNREADABLE, map_column, map_member
from shoal.data.outputs import output_format, packed
from shoal.data.splits import split_files
from shoal.data.stored import Index, Stored
from shoal.lazy import on_first_use

# These import torch, which takes longer than preparing a small file does.
if TYPE_CHECKING:
    from shoal.data.mixture import Mixture, shares_of, training_order
    from shoal.data.order import Indices
    from shoal.data.pairs import Pairs
    from shoal.data.samples import Pick, Samples, evenly, from_each_stride, hold_out, only, without

_HOMES = {"Indices": "order", "Pairs": "pairs"}
_HOMES |= dict.fromkeys(["Mixture", "shares_of", "training_order"], "mixture")
_HOMES |= dict.fromkeys(
    ["Pick", "Samples", "evenly", "from_each_stride", "hold_out", "only", "without"], "samples"
)
__getattr__ = on_first_use(__name__, _HOMES)
__all__: list[str] = []
