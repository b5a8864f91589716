"""Answers a prompt, or each in a file."""

import json
import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from rich.console import Console
from rich.progress import Progress
from torch import nn

from shoal.data import json_digest, output_format, plain_suffix
from shoal.data.chat import Prompt, read_prompts
from shoal.distributed import Mesh, failing_together, results_of
from shoal.errors import ShoalError, _require_at_least, _require_version
from shoal.generation import Sampling, mean_of
from shoal.jobs.trained import OfAModel
from shoal.launch import Failure, Job, give_result, has_caller, print_result
from shoal.recipes import find_rewards
from shoal.recipes.language import LanguageRecipe
from shoal.training import Recipe, full_path, short_name
from shoal.writing import opened_for_user, own_json, write_text, writing

log = logging.getLogger("shoal")

_VERSION = 1
_LOG_SECONDS = 10.0
_SAMPLING = ("max_tokens", "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "seed")


@dataclass(frozen=True)
class Generate(OfAModel):
    """Answer or continue a prompt, or each in a file; or fill in each [MASK] of a prompt."""

    prompt: str = ""
    """The text to answer or continue. By default, the start of a document."""
    data: tuple[str, ...] = ()
    """In place of --prompt, files of records with a prompt each. They need --out."""
    out: str | None = None
    """The JSON Lines file for their answers. The same command again goes on with it."""
    samples: int = 1
    """The number of answers to each prompt of --data."""
    batch: int = 32
    """The batch size: the most answers that a process works on at once."""
    chat: bool = field(default=True, kw_only=True)
    """Put a text to a model that has a chat template as a user's message."""
    max_tokens: int = 200
    """The maximum length of an answer, in new tokens. The end of an answer or a document stops it
    sooner."""
    temperature: float | None = None
    """The sampling temperature; 0 is greedy. By default this and the next four follow the model's
    generation config, if it has one."""
    top_k: int | None = None
    """Draw from this many of the likeliest tokens; 0 for all."""
    top_p: float | None = None
    """Draw from the likeliest tokens that make up this share."""
    min_p: float | None = None
    """Leave out tokens that are less likely than this share of the likeliest."""
    repetition_penalty: float | None = None
    """Above 1, a token that has occurred becomes less likely."""
    seed: int = 0
    """The random seed of the sampling."""

    def __post_init__(self) -> None:
        Sampling.of(None, False, self.picking)
        _require_at_least(1, {"--samples": self.samples, "--batch": self.batch})
        if self.prompt != self.prompt.encode(errors="replace").decode():
            raise ShoalError("--prompt is not UTF-8 text; check the terminal's encoding.")
        if bool(self.data) != bool(self.out):
            raise ShoalError("--data and --out go together; give both.")
        if self.data and self.prompt:
            raise ShoalError("--data has the prompts; leave --prompt out.")
        if not self.data and (self.samples > 1 or self.reward or self.prompt_field):
            raise ShoalError("--samples, --reward and --prompt-field need --data and --out.")

    @property
    def picking(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in _SAMPLING}


def generate(job: Job) -> Failure | None:
    options = Generate.of(job)
    kind = options.kind(job)
    if options.data:
        if kind.generate_text is Recipe.generate_text:
            raise ShoalError(
                f"a run of {short_name(kind.recipe_name)} answers no prompts; try shoal predict."
            )
        _require_new_file(options)
    if options.needs_launch(kind):
        return options.launch(job)
    prompts = (
        read_prompts(options.data, options.prompt_field, options.encoding) if options.data else []
    )
    find_rewards(options.reward)  # Like the prompts, before a large model is loaded.
    recipe, model, mesh = options.open(kind)
    if isinstance(recipe, LanguageRecipe):
        chat = bool(job.options.get("chat")) or (
            options.chat and recipe.has_chat_template and bool(prompts or options.prompt)
        )
        given = options.picking | {"chat": chat}
        sampling = Sampling.of(recipe.generation_defaults, options.samples > 1, given)
        if prompts:
            _answer_all(options, recipe, model, mesh, prompts, sampling)
            return None
    else:
        sampling = Sampling.of(
            None, False, options.picking | {"chat": bool(job.options.get("chat"))}
        )
        if prompts:
            _answer_each(options, recipe, model, mesh, prompts, sampling)
            return None
    if has_caller():
        text = "".join(recipe.generate_text(model, options.prompt, sampling))
        if mesh.rank == 0:
            give_result(text)
        return None
    for piece in recipe.generate_text(model, options.prompt, sampling):
        if mesh.rank == 0:
            print_result(piece, end="")
    if mesh.rank == 0:
        print_result("")
    return None


def _require_new_file(options: Generate) -> None:
    out = Path(full_path(options.out or ""))
    inputs = [file for file in map(Path, options.data) if file.exists()]
    if out.is_dir() or (out.is_file() and any(map(out.samefile, inputs))):
        raise ShoalError(f"--out {options.out} is a folder or an input; name a new file.")
    output_format(out, (".jsonl", ".ndjson"))
    if plain_suffix(out) != out.suffix.lower():
        raise ShoalError(f"--out {options.out} could not be resumed; name an uncompressed file.")


def _answer_each(
    options: Generate, recipe: Recipe[Any], model: nn.Module, mesh: Mesh, prompts: list[Prompt],
    sampling: Sampling,
) -> None:  # fmt: skip
    """Write a record for each prompt, for a recipe that takes one text at a time."""
    if options.samples > 1 or options.reward or not all(type(p.given) is str for p in prompts):
        raise ShoalError("--samples, --reward and messages are for runs of gpt and lm.")
    texts = ["".join(recipe.generate_text(model, each.given, sampling)) for each in prompts]
    if mesh.rank == 0:
        out = Path(full_path(options.out or ""))
        with writing(out, out.parent), opened_for_user(out) as file:
            for prompt, text in zip(prompts, texts, strict=True):
                file.write(_line(prompt.record | {"completion": text}))


def _line(record: dict[str, Any]) -> bytes:
    text = json.dumps(record, ensure_ascii=False, default=str)
    return f"{text}\n".encode(errors="backslashreplace")


def _answer_all(
    options: Generate, recipe: LanguageRecipe[Any], model: nn.Module, mesh: Mesh,
    prompts: list[Prompt], sampling: Sampling,
) -> None:  # fmt: skip
    """Write a record for each answer, in order, after those that an earlier attempt has written."""
    prompting, rewards, world = (
        recipe.prompting(sampling.chat),
        find_rewards(options.reward),
        mesh.group(),
    )
    tokens = [prompting.tokens_of(prompt) for prompt in prompts]
    settings = [
        options.identity(recipe),
        recipe.config.precision,
        asdict(sampling),
        options.samples,
    ]
    records = [json.dumps(prompt.record, default=str) for prompt in prompts]
    file = _Answers(Path(full_path(options.out or "")), options.samples)
    with ExitStack() as stack:

        def begin() -> int:
            digest = json_digest([settings, options.reward, records, tokens])
            return stack.enter_context(file.opened(digest))

        done = results_of(begin if mesh.rank == 0 else int, world)[0]
        progress = stack.enter_context(_Progress(len(prompts), done, shown=mesh.rank == 0))
        generator = recipe.generator(model, sampling.chat, options.batch)
        answered = generator.answers(tokens[done:], options.samples, sampling)
        for prompt, answers in zip(prompts[done:], answered, strict=True):
            texts, ids = [*map(prompting.text_of, answers)], [each.tokens for each in answers]
            scores = rewards([prompt] * len(texts), texts, ids, world) if options.reward else {}
            with failing_together(world):
                if mesh.rank == 0:
                    file.add(prompt.record, {"completion": texts, **scores})
            progress.advance(sum(map(len, ids)))
    if mesh.rank == 0 and not has_caller():
        mean = mean_of(file.rewards)
        scored = "" if mean is None else f", with a mean reward of {mean:.4f}"
        log.info(f"Wrote {len(prompts) * options.samples:,} answer(s) to {options.out}{scored}")


class _Answers:
    """The file of answers. Until it is whole, a hidden note beside it says what it is made from."""

    def __init__(self, path: Path, samples: int) -> None:
        self._path, self._samples = path, samples
        self._note = path.with_name(f".{path.name}.unfinished.json")
        self._file: BinaryIO
        self.rewards: list[float | None] = []

    @contextmanager
    def opened(self, digest: str) -> Iterator[int]:
        """Open it, and give the number of prompts whose answers it already has."""
        path, note = self._path, {"version": _VERSION, "settings": digest}
        if path.exists() and not path.is_file():
            with opened_for_user(path) as self._file:
                yield 0
            return
        if earlier := own_json(self._note) if path.exists() else {}:
            _require_version(self._note, earlier.get("version", 0), _VERSION)
            if earlier != note and path.stat().st_size:
                raise ShoalError(
                    f"{path} has unfinished answers from another model, other prompts or other "
                    "options; go back to those, delete it, or choose another --out."
                )
        with writing(path, path.parent):
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file = path.open("r+b" if earlier else "w+b", buffering=0)
        with self._file:
            with writing(path, path.parent):
                done = self._keep_whole_groups()
                write_text(self._note, json.dumps(note, indent=1))
            yield done
        self._note.unlink()

    def _keep_whole_groups(self) -> int:
        """Cut the file after the last prompt that has all its answers, and count those prompts."""
        done, size = 0, 0
        with self._path.open("rb") as lines:
            for line in lines:
                try:
                    self.rewards.append(json.loads(line).get("reward"))
                except (ValueError, AttributeError):
                    break
                if line.endswith(b"\n") and len(self.rewards) % self._samples == 0:
                    done, size = done + 1, lines.tell()
        del self.rewards[done * self._samples :]
        self._file.truncate(size)
        self._file.seek(size)
        return done

    def add(self, record: dict[str, Any], columns: dict[str, list[Any]]) -> None:
        rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
        self.rewards += [row.get("reward") for row in rows]
        data = memoryview(b"".join(_line(record | row) for row in rows))
        with writing(self._path, self._path.parent):
            while data:
                data = data[self._file.write(data) :]
            self._file.flush()


class _Progress:
    """A bar on a terminal, and plain lines in a log."""

    def __init__(self, total: int, done: int, shown: bool) -> None:
        self._total, self._done, self._tokens = total, done, 0
        self._began = self._shown_at = time.monotonic()
        console = Console(stderr=True)
        self._bar = Progress(console=console, disable=not (shown and console.is_interactive))
        self._task = self._bar.add_task("Answering", total=total, completed=done)
        if done:
            log.info(f"Going on after {done:,} of {total:,} prompts")

    def __enter__(self) -> "_Progress":
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def advance(self, tokens: int) -> None:
        self._done, self._tokens, now = self._done + 1, self._tokens + tokens, time.monotonic()
        speed = self._tokens / (now - self._began)
        text = f"{self._done:,}/{self._total:,} prompts  {speed:,.0f} tokens/s"
        self._bar.update(self._task, completed=self._done, description=text)
        is_due = now > self._shown_at + _LOG_SECONDS or self._done == self._total
        if self._bar.disable and is_due:
            log.info(text)
            self._shown_at = now
