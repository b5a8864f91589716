"""Text readers, tokenizers and token stores."""

from typing import TYPE_CHECKING

from shoal.data.records import has_records, record_text, records
from shoal.data.text.builtin import python_text
from shoal.data.text.corpus import Corpus
from shoal.data.text.documents import TextReader, pieces_of, text_blocks, text_files
from shoal.data.text.megatron import store_files
from shoal.data.text.prepare import write_store
from shoal.data.text.stores import Store, find_stores, tokenizer_folder
from shoal.data.text.tokenizer import (
    DEFAULT_VOCABULARY,
    SHORT_TEXT,
    Tokenizer,
    leading_tokens,
    load_tokenizer,
    sample,
    tokenizer_of_transformers,
    train_tokenizer,
)
from shoal.lazy import on_first_use

if TYPE_CHECKING:
    from shoal.data.text.windows import Windows

__getattr__ = on_first_use(__name__, {"Windows": "windows"})
__all__: list[str] = []
