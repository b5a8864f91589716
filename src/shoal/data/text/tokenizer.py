"""Any Hugging Face tokenizer, or a byte-level BPE trained on a sample of the data."""

import hashlib
import heapq
import json
import logging
import random
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers
from tokenizers.implementations import BertWordPieceTokenizer

from shoal.data.hub import PretrainedModel, hub_file, import_transformers, is_hub_name
from shoal.errors import ShoalError
from shoal.writing import write_text

log = logging.getLogger("shoal")

END_OF_TEXT = "<|endoftext|>"
DEFAULT_VOCABULARY = 4096
SMALLEST_VOCABULARY = 257
"""Every byte, and the end of text."""
SAMPLE_CHARS = 1 << 25
SHORT_TEXT = 1 << 16
"""The most characters that are encoded without asking how many of them are needed."""

_USUAL_ENDS = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>", "[SEP]")
_KEPT = re.compile(
    r"(?!add_|eos_)\w+_token|(additional|extra)_special_tokens|chat_template|response_\w+"
    r"|model_(max_length|input_names)|(padding|truncation)_side|clean_up_tokenization_spaces"
)
_AS_ITS_FILE = (None, "PreTrainedTokenizerFast", "TokenizersBackend")
_TEMPLATE, _MORE_TEMPLATES = "chat_template.jinja", "additional_chat_templates"
_PROCESSORS_TEMPLATE, _ROLES = "chat_template.json", "special_tokens_map.json"
_LONG_RUN = re.compile(r"(\S{256}|\s{256})")
_FILES = ("tokenizer.json", "vocab.json", "merges.txt", "vocab.txt", "tokenizer_config.json")


class Tokenizer:
    """A tokenizer, and the token that it ends each document with."""

    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        end_token: str | None = None,
        kept: dict[str, object] | None = None,
    ) -> None:
        """Wrap a tokenizer.

        `kept` are settings that only transformers reads, such as a chat template.
        """
        self.kept = {name: value for name, value in (kept or {}).items() if _KEPT.fullmatch(name)}
        # Some tokenizers are published with both set, which would cut documents short.
        backend.no_truncation()
        backend.no_padding()
        known = (t for t in (end_token, *_USUAL_ENDS) if t and backend.token_to_id(t) is not None)
        self.end_token = next(known, END_OF_TEXT)
        backend.add_special_tokens([self.end_token])
        self.backend = backend
        self.end_id: int = backend.token_to_id(self.end_token)
        self.size: int = max(backend.get_vocab().values()) + 1

    def added_tokens(self) -> dict[int, str]:
        """Return the tokens that are kept whole wherever they occur, by their ids."""
        return {n: token.content for n, token in self.backend.get_added_tokens_decoder().items()}

    def with_tokens(self, texts: Sequence[str]) -> "Tokenizer":
        """Return a copy in which each of the `texts` is a special token."""
        backend = tokenizers.Tokenizer.from_str(self.backend.to_str())
        backend.add_special_tokens([t for t in texts if t not in self.added_tokens().values()])
        names = ("extra_special_tokens", "additional_special_tokens")
        name = next((n for n in names if isinstance(self.kept.get(n), list)), names[1])
        listed: Any = self.kept.get(name, [])
        kept = self.kept | {name: list(dict.fromkeys([*listed, *texts]))}
        return Tokenizer(backend, self.end_token, kept)

    @cached_property
    def opening(self) -> list[int]:
        """The token that starts each document, for a tokenizer that adds one, as Llama's does."""
        marked = self.backend.encode("a").ids
        return marked[:1] if marked[1:] == self.encode("a") else []

    def encode(self, text: str) -> list[int]:
        return self.backend.encode(text, add_special_tokens=False).ids

    def encode_pieces(self, texts: Sequence[str], continues: Sequence[bool]) -> list[list[int]]:
        """Encode on all cores. A text that `continues` a document may start with a space."""
        if self._adds_leading_space:
            texts = [t.removeprefix(" ") if c else t for t, c in zip(texts, continues, strict=True)]
        encoded = self.backend.encode_batch_fast(texts, add_special_tokens=False)
        return [
            e.ids if c else self.opening + e.ids for e, c in zip(encoded, continues, strict=True)
        ]

    @cached_property
    def _adds_leading_space(self) -> bool:
        return self.encode("a") + self.encode(" a") != self.encode("a a")

    def decode(self, ids: Sequence[int]) -> str:
        return self.backend.decode(ids, skip_special_tokens=False)

    @cached_property
    def digest(self) -> str:
        """Return a digest, equal for tokenizers that give the same tokens."""
        return hashlib.sha256(f"{self.end_token}{self.backend.to_str()}".encode()).hexdigest()

    def roles(self) -> dict[str, Any]:
        return {**self.kept, "eos_token": self.end_token}

    def save(self, folder: Path) -> None:
        """Write the two files from which both Shoal and transformers load it."""
        settings = {"tokenizer_class": "PreTrainedTokenizerFast", **self.roles()}
        folder.mkdir(parents=True, exist_ok=True)
        write_text(folder / "tokenizer.json", self.backend.to_str())
        write_text(folder / "tokenizer_config.json", json.dumps(settings, indent=1))

    def save_beside(self, files: dict[str, Path], folder: Path) -> None:
        """Save it for an export, and take out of its source's `files` those that contradict it.

        transformers lets a template's own file and a map of special tokens overrule the settings.
        """
        self.save(folder)
        template, roles = self.kept.get("chat_template"), self.roles()
        templates = [
            n for n in files if n.startswith((_TEMPLATE, _PROCESSORS_TEMPLATE, _MORE_TEMPLATES))
        ]
        homes = {files[n].parents[n.count("/")] for n in templates}
        if any(_settings_in(home).get("chat_template") != template for home in homes):
            for name in templates:
                del files[name]
            if isinstance(template, str):  # A processor reads only this file.
                write_text(folder / _TEMPLATE, template)
        with suppress(KeyError, ValueError, AttributeError):
            theirs = json.loads(files[_ROLES].read_bytes())
            ours = {
                n: roles[n] for n, x in theirs.items() if _as_text(x) != roles.get(n, _as_text(x))
            }
            if ours:
                write_text(folder / _ROLES, json.dumps(theirs | ours, indent=1))


def leading_tokens(backend: tokenizers.Tokenizer, text: str, count: int) -> tokenizers.Encoding:
    """Encode a text, or enough of a long one for well over `count` tokens.

    An encoding takes over 100 bytes for each character. The cut changes only tokens next to it.
    """
    chars = max(SHORT_TEXT, 16 * count)
    while True:
        encoded = backend.encode(text[:chars], add_special_tokens=False)
        if chars >= len(text) or len(encoded) > 2 * count + 64:
            return encoded
        chars *= 2


def _byte_level(model: models.BPE) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return backend


def sample(texts: Iterable[str], budget: int = SAMPLE_CHARS) -> list[str]:
    """Return a seeded, even sample of the texts that holds at most about `budget` characters."""
    draws, size = random.Random(0), 0
    kept: list[tuple[float, str]] = []
    overhead = 64  # Of keeping a string, so that many tiny ones are bounded too.
    for text in texts:
        heapq.heappush(kept, (draws.random(), text))
        size += len(text) + overhead
        while size > budget and len(kept) > 1:
            size -= len(heapq.heappop(kept)[1]) + overhead
    return [text for _, text in kept]


def train_tokenizer(texts: Iterable[str], vocab_size: int) -> Tokenizer:
    """Return a byte-level BPE of at most `vocab_size` tokens."""
    if vocab_size < SMALLEST_VOCABULARY:
        raise ShoalError(
            f"--vocab-size {vocab_size} cannot hold every byte and the end of text; use "
            f"{SMALLEST_VOCABULARY} or more."
        )
    chosen = sample(texts)
    log.info(
        f"Training a tokenizer of {vocab_size:,} tokens on {sum(map(len, chosen)):,} characters"
    )
    backend = _byte_level(models.BPE())
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=[END_OF_TEXT],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    # Merging takes time that is quadratic in the length of an unbroken run of characters.
    parts = (part for text in chosen for part in _LONG_RUN.split(text))
    backend.train_from_iterator(parts, trainer)
    return Tokenizer(backend, END_OF_TEXT)


def has_tokenizer(folder: Path) -> bool:
    return (folder / "tokenizer.json").is_file() or all(
        (folder / name).is_file() for name in ("vocab.json", "merges.txt")
    )


def _settings_in(folder: Path) -> dict[str, Any]:
    config = folder / "tokenizer_config.json"
    settings = json.loads(config.read_bytes()) if config.is_file() else {}
    if (template := folder / _TEMPLATE).is_file():
        settings["chat_template"] = template.read_text(encoding="utf-8")
    if others := sorted(folder.glob(f"{_MORE_TEMPLATES}/*.jinja")):
        named = {"default": settings.get("chat_template")}
        settings["chat_template"] = named | {p.stem: p.read_text("utf-8") for p in others}
    return settings


def load_tokenizer(source: str | Path, stops: Sequence[int] = ()) -> Tokenizer:
    """Load a tokenizer from its file, a folder, or a name on the Hugging Face hub.

    If it names no end token, the first of its model's `stops` is that.
    """
    path = Path(source)
    if not path.exists():
        path = _download(str(source))
    folder = path if path.is_dir() else path.parent
    if path.is_dir():
        path = next((folder / name for name in _FILES[:-1] if (folder / name).is_file()), folder)
    try:
        settings = _settings_in(folder)
        given = {name: _as_text(value) for name, value in sorted(settings.items()) if value}
        backend = _read(path, settings.get("do_lower_case", True))
        end = given.get("eos_token") or _first_token(backend, stops) or given.get("sep_token")
        return Tokenizer(backend, end, given)
    except Exception as error:  # The tokenizers library raises nothing more specific.
        raise ShoalError(
            f"{source} is not a tokenizer ({error}); give a tokenizer.json, a vocab.json beside "
            "its merges.txt, a vocab.txt, or a folder with one of those."
        ) from None


def tokenizer_of_transformers(source: PretrainedModel, stops: Sequence[int]) -> Tokenizer:
    """Load a model's tokenizer as transformers does, whose class may split unlike its file."""
    has_file = source.has_any("tokenizer.json")
    if has_file and source.settings_in(_FILES[-1]).get("tokenizer_class") in _AS_ITS_FILE:
        return load_tokenizer(source.address, stops)
    auto = import_transformers("this model's tokenizer").AutoTokenizer
    try:
        name, revision = source.name_and_revision()
        theirs = auto.from_pretrained(name, revision=revision, trust_remote_code=False)
        backend = theirs.backend_tokenizer
    except Exception as error:  # Each family's reader has errors of its own.
        reason = " ".join(str(error).split())
        raise source.refusal(
            f"has a tokenizer that does not load ({reason:.200}); check it."
        ) from None
    kept = load_tokenizer(source.address).kept if has_file else {}
    kept |= {**theirs.special_tokens_map, "chat_template": theirs.chat_template}
    end = theirs.eos_token or _first_token(backend, stops)
    return Tokenizer(backend, end, {name: value for name, value in kept.items() if value})


def _first_token(backend: tokenizers.Tokenizer, ids: Sequence[int]) -> str | None:
    return next(filter(None, (backend.id_to_token(n) for n in ids if n >= 0)), None)


def _as_text(setting: Any) -> Any:
    """Return a token's text. It may be given with flags, which the tokenizer's file has too."""
    if isinstance(setting, list):
        return [_as_text(each) for each in setting]
    return setting.get("content", setting) if isinstance(setting, dict) else setting


def _read(path: Path, lowercase: bool) -> tokenizers.Tokenizer:
    if path.name in ("vocab.json", "merges.txt"):
        files = (str(path.with_name(name)) for name in ("vocab.json", "merges.txt"))
        return _byte_level(models.BPE.from_file(*files))
    if path.suffix == ".txt":
        wordpiece = BertWordPieceTokenizer(str(path), lowercase=lowercase)
        return tokenizers.Tokenizer.from_str(wordpiece.to_str())
    return tokenizers.Tokenizer.from_file(str(path))


def _download(name: str) -> Path:
    """Return the hub's cached folder for `name`, with its tokenizer's files in it."""
    if not is_hub_name(name) or name.endswith((".json", ".txt")):
        raise ShoalError(f"--tokenizer {name} does not exist; check the path.")
    whole = hub_file(name, _FILES[0], "--tokenizer")
    others = [hub_file(name, file, "--tokenizer") for file in _FILES[-1 if whole else 1 :]]
    hub_file(name, _TEMPLATE, "--tokenizer")
    for path in filter(None, (whole, *others)):
        return path.parent
    raise ShoalError(f"{name} has no tokenizer.json or vocabulary; name another --tokenizer.")
