"""MkDocs hooks that lay the site out like the repository, and write the reference from the code."""

import html
import importlib
import re
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

from shoal import jobs, usage
from shoal.cli import doctor, prepare, report, score, serve
from shoal.recipes import find_recipe

PUBLISHED = (
    "*.md",
    "LICENSE",
    "docs/**/*.md",
    "docs/**/*.png",
    "docs/*.css",
    "examples/*.*",
    "src/**/*.py",
)
# `shoal.recipes` lists no names, since it loads a recipe only when that is used.
MODULES = ("shoal", "shoal.recipes.gpt", "shoal.recipes.lm", "shoal.recipes.ernie")
RECIPES = ("gpt", "lm", "ernie", "ctr", "rec", "fno")
COMMANDS = {
    "generate": jobs.Generate,
    "eval": jobs.Eval,
    "predict": jobs.Predict,
    "export": jobs.Export,
    "score": score.Score,
    "plan": jobs.PlanOptions,
    "prepare": prepare.Prepare,
    "report": report.Report,
    "serve": serve.Serve,
    "doctor": doctor.Doctor,
}


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Publish each file under its path in the repository, so that one link serves in both."""
    root = Path(config.config_file_path).parent
    published = Files(file for file in files if file.src_dir != config.docs_dir)
    for path in sorted(path for pattern in PUBLISHED for path in root.glob(pattern)):
        name = path.relative_to(root).as_posix()
        file = File(name, str(root), config.site_dir, config.use_directory_urls)
        if path.suffix not in (".md", ".png", ".css", ".ipynb"):
            file.dest_uri += ".txt"  # A browser then shows it, and does not download it.
        published.append(file)
    pages = {name: _options(f"train {name}", _defaults(name), "#") for name in RECIPES}
    for name, parts in (pages | {"commands": _commands(), "names": _foreign_names()}).items():
        content = "\n\n".join(parts)
        published.append(File.generated(config, f"docs/reference/{name}.md", content=content))
    return published


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    """Append the generated part of a reference page."""
    if page.file.src_uri == "docs/reference/api.md":
        return "\n\n".join([markdown, *(part for name in MODULES for part in _api(name))])
    if page.file.src_uri == "docs/reference/options.md":
        links = [f"- [`shoal train {name}`]({name}.md)" for name in RECIPES]
        links += [f"- [`shoal {name}`](commands.md#shoal-{name})" for name in COMMANDS]
        return "\n".join([markdown, *links, "- [Other tools' names](names.md)"])
    # In a table's code, GitHub needs a bar to be escaped, and MkDocs would show the backslash.
    return re.sub(r"^\|.*", _unescape_bars_in_code, markdown, flags=re.M)


def _unescape_bars_in_code(row: re.Match[str]) -> str:
    return re.sub(r"`[^`]*`", lambda code: code[0].replace(r"\|", "|"), row[0])


def _api(name: str) -> Iterator[str]:
    """Yield a mkdocstrings directive for each name in the module's `__all__`, and its modules'."""
    module = importlib.import_module(name)
    inner = [each for each in module.__all__ if isinstance(getattr(module, each), ModuleType)]
    if module.__all__:
        yield f"## `{name}`"
    # The predictors share a private base class. The recipes' base has an entry of its own.
    options = "\n    options: {inherited_members: true}" if name == "shoal" else ""
    yield from (f"::: {name}.{each}{options}" for each in module.__all__ if each not in inner)
    for each in inner:
        yield from _api(f"{name}.{each}")


def _defaults(recipe: str) -> Any:
    """Return the config of a run that is given no options."""
    # Not `jobs.resolved_config`, which would take the options of a run that is in runs/RECIPE.
    return find_recipe(recipe).config_type(out=f"runs/{recipe}")._suited_to({})


def _commands() -> Iterator[str]:
    yield "# Other commands"
    yield "`shoal verify` takes the options of `shoal train`, and `shoal plan` adds to them."
    for name, kind in COMMANDS.items():
        yield from _options(name, kind, "##")


def _options(command: str, config: Any, level: str) -> Iterator[str]:
    """Yield what `shoal COMMAND --help` says, with a table for each of its sections."""
    yield f"{level} shoal {command}"
    summary = usage.summary_of(config if isinstance(config, type) else type(config))
    purpose, _, example = summary.partition("For example:")
    yield _prose(purpose)
    if example:
        yield f"```sh\n{' '.join(example.split())}\n```"
    for section in usage.sections_of(config):
        yield f"{level}# {section.title}"
        yield _prose(section.text)
        rows = [(_call(each), _prose(each.default), _prose(each.text)) for each in section.options]
        yield _table(("Option", "Default", "Meaning"), rows)


def _call(option: usage.Option) -> str:
    if option.is_switch and option.value is True:
        return _code(option.flag, option.off_flag)
    return f"`{option.flag}`" if option.is_positional else _code(option.flag, option.values)


def _foreign_names() -> Iterator[str]:
    yield "# Other tools' names"
    yield (
        "These are options of transformers, TRL, peft, Axolotl and Megatron, with what Shoal has "
        "in their place. They are not aliases: a command that is given one stops with this answer."
    )
    shown: set[tuple[str, ...]] = set()
    for recipe, title in (("lm", "For shoal train lm"), ("gpt", "Where shoal train gpt differs")):
        answers = usage.foreign_table(_defaults(recipe))
        rows = [(", ".join(map(_code, names)), _prose(answer)) for names, answer in answers]
        yield f"## {title}"
        yield _table(("Their name", "In Shoal"), [row for row in rows if row not in shown])
        shown.update(rows)


def _code(*words: str) -> str:
    return " ".join(f"`{word}`" for word in words if word)


def _prose(text: str) -> str:
    """Return plain text as one line of Markdown, with its options as code."""
    text = re.sub(r"[*_|\[`]", lambda mark: f"&#{ord(mark[0])};", html.escape(text, quote=False))
    return re.sub(r"--\w[\w.-]*\w", r"`\g<0>`", " ".join(text.split()))


def _table(head: tuple[str, ...], rows: list[Any]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [head, ["---"] * len(head), *rows])
