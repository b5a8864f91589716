"""shoal prepare."""

import logging
from dataclasses import dataclass
from pathlib import Path

from shoal.cli.arguments import parse
from shoal.data import tokenizer_files
from shoal.data.text import (
    DEFAULT_VOCABULARY,
    TextReader,
    load_tokenizer,
    store_files,
    tokenizer_folder,
    train_tokenizer,
    write_store,
)
from shoal.errors import ShoalError
from shoal.usage import Positional
from shoal.writing import replacing_files, require_ours, writing

log = logging.getLogger("shoal")


@dataclass(frozen=True)
class Prepare:
    """Tokenize text into a store that shoal train reads with --data PREFIX."""

    files: Positional[tuple[str, ...]]
    """Text or JSON Lines files, gzipped or not, and folders of them."""
    out: str
    """The PREFIX of PREFIX.bin, PREFIX.idx and the folder PREFIX.tokenizer."""
    tokenizer: str | None = None
    """The tokenizer, as a hub name, file or folder. By default a byte-level BPE is trained on a
    sample."""
    vocab_size: int | None = None
    """The size of the tokenizer to train; by default 4096."""
    text_field: str = "text"
    """The field of a JSON Lines record that holds its text."""
    encoding: str | None = None
    """The encoding of text files that have no byte-order mark, such as cp1252 or gbk. By default
    UTF-8."""


def prepare_command(arguments: list[str]) -> None:
    options = parse(Prepare, arguments, "prepare")
    if not options.files:
        raise ShoalError("shoal prepare has no files to read; name them before --out.")
    if options.tokenizer and options.vocab_size is not None:
        raise ShoalError("--vocab-size is for a tokenizer to train; give that or --tokenizer.")
    prefix = Path(options.out).expanduser()
    if options.out.endswith("/") or not prefix.name:
        raise ShoalError(f"--out {options.out} is a folder; add a name, as in {prefix / 'tokens'}.")
    files, beside = store_files(prefix), tokenizer_folder(prefix)
    earlier = [*files, *own] if (own := tokenizer_files(beside)) else []
    require_ours(files, earlier)
    reader = TextReader(list(map(Path, options.files)), options.text_field, options.encoding)
    if options.tokenizer:
        tokenizer = load_tokenizer(options.tokenizer)
    else:
        size = DEFAULT_VOCABULARY if options.vocab_size is None else options.vocab_size
        tokenizer = train_tokenizer((piece.text for piece in reader), size)
    with (
        writing(prefix, prefix.parent),
        replacing_files(prefix.parent, earlier, last=files[1].name) as staging,
    ):
        write_store(reader, tokenizer, staging / prefix.name)
        tokenizer.save(staging / beside.name)
    log.info(f"Wrote {files[0]}, {files[1]} and {beside}")
