"""shoal.train, shoal.open_run, and the run that they return."""

import json
import os
import tempfile
import tomllib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self

from shoal.api.process import Handlers, KeptProcess, perform
from shoal.api.records import Records
from shoal.api.values import RewardFunctions, as_table, recipe_name
from shoal.errors import ShoalError
from shoal.launch import Job

PathLike = str | os.PathLike[str]

_DATA = ("data", "val_data", "test_data")


def train(
    recipe: str | type,
    *,
    on_metrics: Callable[[dict[str, Any]], object] | None = None,
    **options: Any,
) -> "Run":
    """Train or resume a run, as the command `shoal train` does, and return it.

    Args:
        recipe: "gpt", "lm", "ernie", "ctr", "rec" or "fno"; or a subclass of `Recipe`, itself or
            as "FILE.py:CLASS".
        on_metrics: Is called in this process with each new line of metrics, while the run waits.
            If it raises an exception, the run saves a checkpoint and stops, and `train` raises it.
        **options: The command's options. A group of them is a dict, as in `lora={"rank": 8}`.
            `data`, `val_data` and `test_data` take paths, or records in memory, which are copied
            into the run folder. `reward` also takes functions.

    Raises:
        ShoalError: An option or the data is wrong, or a process of the run has failed.
    """
    name, rewards = recipe_name(recipe), RewardFunctions(options.pop("reward", None))
    if not (on_metrics is None or callable(on_metrics)):
        raise ShoalError(f"on_metrics is {on_metrics!r:.50}; give a function, such as print.")
    data = {key: options.pop(key) for key in _DATA if options.get(key) is not None}
    joins = options.pop("join") if isinstance(options.get("join"), Mapping) else {}
    table = as_table(options | {"reward": rewards.names or None})
    known = _toml(table.get("config")) | table
    out = table.setdefault("out", known.get("out") or f"runs/{name.rpartition(':')[2]}")
    if not (out and isinstance(out, str)):
        raise ShoalError(f"out is {out!r}; name a folder for the run.")
    run = Run(_full(out), _rewards=rewards)
    records = _records(run.path / "records", run.options | known | {"recipe": name})
    handlers: dict[str, Callable[[Any], Any]] = {"reward": rewards}
    if on_metrics is not None:
        handlers["metrics"] = lambda line: (on_metrics(line), None)[1]
    try:
        table |= {key: records.paths(value, key) for key, value in data.items()}
        for column, side in joins.items():
            paths = records.paths(side, f"join[{column!r}]")
            table.setdefault("join", []).extend(f"{path}:{column}" for path in paths)
        _perform(Job("train", name, table), handlers, records)
    finally:
        records.discard(unless_in=str(run.options))
    return run


def open_run(run: PathLike, *, recipe: str | type | None = None) -> "Run":
    """Open a run for use. No model is loaded until a method needs it.

    Args:
        run: A run folder, for its best or latest checkpoint, or a checkpoint's folder. For
            `generate` and `evaluate` it may also be a language model's folder or name on the hub.
        recipe: The run's own recipe, if its file has moved or you have never trained with it.

    Raises:
        ShoalError: There is no such run or model, or it has no checkpoint yet.
    """
    if not isinstance(run, str | os.PathLike):
        raise ShoalError(f"{run!r:.50} is no run; give the path of a run folder.")
    named, path = None if recipe is None else recipe_name(recipe), _full(run)
    opened = Run(path if path.exists() else os.fspath(run), named)
    if not (opened.options and any(opened.path.glob("checkpoints/step-*"))):
        opened._do("open", {})  # Only the recipes can tell a model from a mistake.
    return opened


class Run:
    """A trained run, from `train` or `open_run`.

    Each method does what the command of that name does, and takes its options as keywords. It
    loads the model in a process of its own. Within `with run:`, that process and its model stay for
    the next call.
    """

    path: Path
    """The run folder."""

    def __init__(
        self, _name: PathLike, _recipe: str | None = None, _rewards: RewardFunctions | None = None
    ) -> None:
        self._name, self._recipe = os.fspath(_name), _recipe
        self._rewards = _rewards or RewardFunctions(None)
        self._kept: KeptProcess | None = None
        path = Path(_name)
        self.path = path.parents[1] if path.parent.name == "checkpoints" else path

    def __repr__(self) -> str:
        return f"shoal.open_run({self._name!r})"

    def __enter__(self) -> Self:
        self._kept = self._kept or KeptProcess()
        return self

    def __exit__(self, *_: object) -> None:
        if kept := self._kept:
            self._kept = None
            kept.close()

    def __fspath__(self) -> str:
        """So that a run can be given as `init_from` or `teacher`."""
        return self._name

    @property
    def options(self) -> dict[str, Any]:
        """The options that it was trained with, as its config.toml has them."""
        return _toml(self.path / "config.toml")

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """The lines of metrics.jsonl so far: one for each step, and one for each evaluation."""
        lines: list[dict[str, Any]] = []
        with suppress(FileNotFoundError), (path := self.path / "metrics.jsonl").open("rb") as file:
            try:
                lines.extend(json.loads(line) for line in file if line.endswith(b"\n"))
            except ValueError:
                number = len(lines) + 1
                raise ShoalError(f"{path}, line {number} is damaged; delete that line.") from None
        return lines

    def generate(self, prompts: Any = "", *, as_records: bool = False, **options: Any) -> Any:
        """Return a text for each prompt: the model's answer, or how it continues the prompt.

        Args:
            prompts: A list of texts, chats or records, a table of records, or the `Path` of a
                file. One text or one chat gives one text back. With `samples=K`, the K answers to
                a prompt follow each other.
            as_records: Return dicts, with the prompt's fields, `completion` and any `reward`.
            **options: Those of `shoal generate`, such as `max_tokens`, `temperature` and `out`.
        """
        prompts, files = options.pop("prompt", prompts), options.pop("data", None)
        if files is None and isinstance(prompts, list | tuple) and not prompts:
            return []
        is_listed = isinstance(prompts, list | tuple) and not isinstance(prompts[0], os.PathLike)
        is_chat = is_listed and all(isinstance(m, Mapping) and "role" in m for m in prompts)
        is_one = files is None and (isinstance(prompts, str) or is_chat)
        if is_one and not prompts:
            return self._do("generate", options)
        with self._scratch({"text_field": options.get("prompt_field") or "prompt"}) as records:
            if files is None and (is_one or is_listed):
                options["data"] = records.write([prompts] if is_one else prompts, "prompts")
            else:
                options["data"] = records.paths(prompts if files is None else files, "prompts")
            out = options["out"] = options.get("out") or records.folder / "answers.jsonl"
            self._do("generate", options, records)
            answers = _json_lines(out)
        answers = answers if as_records else [answer["completion"] for answer in answers]
        return answers[0] if is_one and len(answers) == 1 else answers

    def evaluate(self, data: Any = None, **options: Any) -> dict[str, Any]:
        """Return the `val_` metrics on `data`, or on the run's own held-out data.

        Args:
            data: Paths, or records in memory.
            **options: Those of `shoal eval`, such as `layout` and `reward`.
        """
        with self._scratch(self.options | options) as records:
            paths = None if data is None else records.paths(data, "data")
            return dict(self._do("eval", options | {"data": paths}, records))

    def predict(self, data: Any, *, out: PathLike | None = None, **options: Any) -> Any:
        """Return the rows that `shoal predict` writes, as dicts; for fno, an array.

        Args:
            data: Paths, or records in memory. They need no labels.
            out: Write the rows to this file instead, in the format of its ending, and return None.
            **options: Those of `shoal predict`, such as `keep` and `top`.
        """
        with self._scratch(self.options) as records:
            file = records.folder / ("rows.npy" if records.takes_arrays else "rows.jsonl")
            given = {"data": records.paths(data, "data"), "out": file if out is None else out}
            self._do("predict", options | given, records)
            if out is not None:
                return None
            if not records.takes_arrays:
                return _json_lines(file)
            import numpy as np

            return np.load(file)

    def export(self, out: PathLike, **options: Any) -> Path:
        """Write the model for use elsewhere, and return the path.

        Args:
            out: The folder to write.
            **options: Those of `shoal export`, such as `adapter` and `dtype`.
        """
        self._do("export", options | {"out": out})
        return _full(out)

    @contextmanager
    def _scratch(self, options: Mapping[str, Any]) -> Iterator[Records]:
        with tempfile.TemporaryDirectory(prefix="shoal-") as folder:
            yield _records(Path(folder), options)

    def _do(self, command: str, options: dict[str, Any], records: Records | None = None) -> Any:
        rewards = RewardFunctions(options.get("reward"))
        table = as_table({"recipe": self._recipe, **options, "reward": rewards.names or None})
        if command == "eval" and not rewards.names:
            rewards = self._rewards
        how = self._kept.perform if self._kept else perform
        if self._kept and table.get("layout"):  # Its processes need the memory.
            self._kept.close()
            how = perform
        return _perform(Job(command, self._name, table), {"reward": rewards}, records, how)


def _perform(
    job: Job, handlers: Handlers, records: Records | None,
    how: Callable[[Job, Handlers], Any] = perform,
) -> Any:  # fmt: skip
    try:
        return how(job, handlers)
    except ShoalError as error:
        if records and (message := records.reworded(str(error))) != str(error):
            raise type(error)(message) from None
        raise


def _records(folder: Path, options: Mapping[str, Any]) -> Records:
    field = options.get("text_field") or "text"
    field = options.get("prompt_field") or "prompt" if options.get("reward") else field
    return Records(folder, str(field), takes_arrays=options.get("recipe") == "fno")


def _full(path: PathLike) -> Path:
    return Path(os.path.abspath(os.path.expanduser(path)))


def _toml(path: Any) -> dict[str, Any]:
    """Return a file's options, or none. The job says what is wrong with a file that it needs."""
    with suppress(OSError, ValueError, TypeError):
        table = tomllib.loads(_full(path).read_text("utf-8-sig"))
        return {key.lower().replace("-", "_"): value for key, value in table.items()}
    return {}


def _json_lines(path: PathLike) -> list[dict[str, Any]]:
    try:
        return [json.loads(line) for line in _full(path).read_bytes().splitlines()]
    except (OSError, ValueError):
        raise ShoalError("the results are not JSON Lines; give out=, and read that file.") from None
