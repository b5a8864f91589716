"""Users' files, the cache, and the order of samples."""

from shoal.data._cache import cached, stamps
from shoal.data._checksum import (
    checksum,
    checksum_in,
    file_digest,
    json_digest,
    known_digest,
    link_files,
)
from shoal.data._decoding import open_text, read_text, require_text
from shoal.data._files import existing_files, files_in, plain_suffix
from shoal.data._hub import (
    ADAPTER,
    PretrainedModel,
    digest_of_files,
    import_transformers,
    is_hub_name,
)
from shoal.data._mixture import Mixture, shares_of, training_order
from shoal.data._model_folder import (
    ADAPTER_WEIGHTS,
    GENERATION,
    copy_files,
    exported_files,
    kept_files,
    replacing_model,
    tokenizer_files,
    write_weights,
)
from shoal.data._npz import UNREADABLE, map_member
from shoal.data._order import Indices
from shoal.data._outputs import output_format, packed
from shoal.data._pairs import Pairs
from shoal.data._samples import Pick, Samples, evenly, from_each_stride, hold_out, only, without
from shoal.data._splits import split_files
from shoal.data._stored import Index, Stored

__all__: list[str] = []
