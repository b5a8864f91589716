"""Turns text into a token store, on all cores and in bounded memory."""

import logging
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from shoal.data.text.documents import Piece, TextReader
from shoal.data.text.megatron import StoreWriter
from shoal.data.text.tokenizer import Tokenizer

log = logging.getLogger("shoal")

_BATCH_CHARS = 1 << 20
_BATCH_PIECES = 1 << 13
_REPORT_SECONDS = 15


def _batches(pieces: Iterable[Piece]) -> Iterator[tuple[list[Piece], list[bool]]]:
    """Return runs of pieces, with whether each continues the piece before it."""
    batch, continues, size, within = [], [], 0, False
    for piece in pieces:
        batch.append(piece)
        continues.append(within)
        size, within = size + len(piece.text), not piece.ends_document
        if size >= _BATCH_CHARS or len(batch) >= _BATCH_PIECES:
            yield batch, continues
            batch, continues, size = [], [], 0
    yield batch, continues


def _encoded(pieces: Iterable[Piece], tokenizer: Tokenizer) -> Iterator[tuple[Piece, list[int]]]:
    """Return each piece's tokens, in order.

    Two batches are under way, so reading never idles a core.
    """
    with ThreadPoolExecutor(2) as pool:
        pending = []
        for batch, continues in _batches(pieces):
            texts = [piece.text for piece in batch]
            pending.append((batch, pool.submit(tokenizer.encode_pieces, texts, continues)))
            if len(pending) > 2:
                done, tokens = pending.pop(0)
                yield from zip(done, tokens.result(), strict=True)
        for done, tokens in pending:
            yield from zip(done, tokens.result(), strict=True)


def write_store(reader: TextReader, tokenizer: Tokenizer, prefix: Path) -> None:
    """Write every document's tokens, each followed by the tokenizer's end token."""
    reported = time.monotonic()
    with StoreWriter(prefix, tokenizer.size) as store:
        for piece, tokens in _encoded(reader, tokenizer):
            if piece.ends_document:
                store.add([*tokens, tokenizer.end_id])
                store.end_document()
            else:
                store.add(tokens)
            if time.monotonic() > reported + _REPORT_SECONDS:
                reported = time.monotonic()
                log.info(f"{store.tokens:,} tokens so far")
    empty = f"; passed over {reader.empty_documents:,} empty" if reader.empty_documents else ""
    log.info(f"Tokenized {store.documents:,} document(s) into {store.tokens:,} tokens{empty}")
