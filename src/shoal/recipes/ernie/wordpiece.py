"""A WordPiece tokenizer with BERT's special tokens, given or trained on a sample of the data."""

import logging
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

from shoal.data.text import Tokenizer, load_tokenizer, sample
from shoal.errors import ShoalError

log = logging.getLogger("shoal")

DEFAULT_VOCABULARY = 8000
_SPECIAL = {"pad": "[PAD]", "unk": "[UNK]", "cls": "[CLS]", "sep": "[SEP]", "mask": "[MASK]"}
_SAMPLE_CHARS = 1 << 24
_ALPHABET_SHARE = 0.8
_LONG_WORD = re.compile(r"[!-~]{100,}")


class WordPieces(Tokenizer):
    def __init__(self, backend: tokenizers.Tokenizer, source: object) -> None:
        for token in _SPECIAL.values():
            if backend.token_to_id(token) is None:
                raise ShoalError(f"the tokenizer {source} has no {token}; use one like BERT's.")
        backend.add_special_tokens(list(_SPECIAL.values()))
        backend.encode_special_tokens = True  # A [MASK] in somebody's text is just text.
        super().__init__(backend, _SPECIAL["sep"])
        ids = {role: backend.token_to_id(token) for role, token in _SPECIAL.items()}
        self.pad_id, self.start_id, self.mask_id = ids["pad"], ids["cls"], ids["mask"]
        reserved = re.compile(r"\[(unused[0-9]+|[A-Z]{3,4})\]")
        special = {i for i, token in backend.get_added_tokens_decoder().items() if token.special}
        vocabulary = backend.get_vocab().items()
        self.ordinary = np.array(
            sorted(
                i for token, i in vocabulary if i not in special and not reserved.fullmatch(token)
            )
        )
        """The tokens that may stand in for another."""

    @classmethod
    def load(cls, source: str | Path) -> "WordPieces":
        return cls(load_tokenizer(source).backend, source)

    def roles(self) -> dict[str, object]:
        inputs = ["input_ids", "token_type_ids", "attention_mask"]
        return {
            **self.kept,
            **{f"{role}_token": token for role, token in _SPECIAL.items()},
            "model_input_names": inputs,
        }


def _untrained(vocabulary: dict[str, int] | None = None) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(models.WordPiece(vocabulary, unk_token=_SPECIAL["unk"]))
    backend.normalizer = normalizers.BertNormalizer(lowercase=True)
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.WordPiece()
    return backend


def train_wordpieces(texts: Iterable[str], size: int) -> WordPieces:
    """Train a vocabulary of at most `size` tokens.

    Each Chinese character is a token, and the rarest become [UNK].
    """
    backend = _untrained()
    chosen = [_LONG_WORD.sub(" ", text) for text in sample(texts, _SAMPLE_CHARS)]
    log.info(f"Training a tokenizer of {size:,} tokens on {sum(map(len, chosen)):,} characters")
    written: Counter[str] = Counter()
    for text in chosen:
        written.update(text)
    counts: Counter[str] = Counter()
    for character, count in written.items():
        counts.update(
            dict.fromkeys("".join(backend.normalizer.normalize_str(character).split()), count)
        )
    alphabet, inner = list[str](), list[str]()
    for character in sorted(counts, key=lambda each: (-counts[each], each)):
        if len(_SPECIAL) + len(alphabet) + len(inner) + 2 > _ALPHABET_SHARE * size:
            break
        alphabet.append(character)
        joined = backend.normalizer.normalize_str(f"a{character}")
        if len(backend.pre_tokenizer.pre_tokenize_str(joined)) == 1:
            inner.append(f"##{character}")
    # Left to the trainer, the inner letters get ids in hash order, and the merges differ each run.
    trainer = trainers.WordPieceTrainer(
        vocab_size=size,
        special_tokens=[*_SPECIAL.values(), *inner],
        initial_alphabet=alphabet,
        limit_alphabet=len(alphabet),
        show_progress=False,
    )
    backend.train_from_iterator(chosen, trainer)
    trained = _untrained(backend.get_vocab())
    ends = [(token, trained.token_to_id(token)) for token in (_SPECIAL["sep"], _SPECIAL["cls"])]
    trained.post_processor = processors.BertProcessing(*ends)
    return WordPieces(trained, "that was trained")
