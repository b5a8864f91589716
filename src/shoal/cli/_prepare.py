"""shoal prepare."""

import logging
from dataclasses import dataclass
from pathlib import Path

from tyro.conf import Positional

from shoal.cli._arguments import parse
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

log = logging.getLogger("shoal")


@dataclass(frozen=True)
class Prepare:
    """Tokenize text into a store that shoal train reads with --data PREFIX."""

    files: Positional[tuple[str, ...]]
    """Text or JSON Lines files, gzipped or not, and folders of them."""
    out: str
    """The PREFIX of PREFIX.bin, PREFIX.idx and the folder PREFIX.tokenizer."""
    tokenizer: str | None = None
    """A hub name, file or folder. By default a byte-level BPE is trained on a sample."""
    vocab_size: int | None = None
    """The size of the tokenizer to train; by default 4096."""
    text_field: str = "text"
    """The field of a JSON Lines record that holds its text."""


def prepare_command(arguments: list[str]) -> None:
    options = parse(Prepare, arguments, "prepare")
    if not options.files:
        raise ShoalError("shoal prepare has no files to read; name them before --out.")
    if options.tokenizer and options.vocab_size is not None:
        raise ShoalError("--vocab-size is for a tokenizer to train; give that or --tokenizer.")
    prefix = Path(options.out).expanduser()
    if options.out.endswith("/") or not prefix.name:
        raise ShoalError(f"--out {options.out} is a folder; add a name, as in {prefix / 'tokens'}.")
    reader = TextReader([Path(file) for file in options.files], options.text_field)
    if options.tokenizer:
        tokenizer = load_tokenizer(options.tokenizer)
    else:
        size = DEFAULT_VOCABULARY if options.vocab_size is None else options.vocab_size
        tokenizer = train_tokenizer((piece.text for piece in reader), size)
    try:
        prefix.parent.mkdir(parents=True, exist_ok=True)
        write_store(reader, tokenizer, prefix)
        tokenizer.save(tokenizer_folder(prefix))
    except OSError as error:
        raise ShoalError(
            f"cannot write {prefix}: {error.strerror}; choose another --out."
        ) from None
    log.info("Wrote {}, {} and {}".format(*store_files(prefix), tokenizer_folder(prefix)))
