"""MkDocs hooks that lay the site out like the repository, and write the reference from the code."""

import importlib
import re
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

PUBLISHED = ("*.md", "LICENSE", "docs/**/*.md", "docs/**/*.png", "examples/*.*", "src/**/*.py")
# `shoal.recipes` lists no names, since it loads a recipe only when that is used.
MODULES = ("shoal", "shoal.recipes.gpt", "shoal.recipes.lm", "shoal.recipes.ernie")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Publish each file under its path in the repository, so that one link serves in both."""
    root = Path(config.config_file_path).parent
    published = Files(file for file in files if file.src_dir != config.docs_dir)
    for path in sorted(path for pattern in PUBLISHED for path in root.glob(pattern)):
        name = path.relative_to(root).as_posix()
        file = File(name, str(root), config.site_dir, config.use_directory_urls)
        if path.suffix not in (".md", ".png", ".ipynb"):
            file.dest_uri += ".txt"  # A browser then shows it, and does not download it.
        published.append(file)
    return published


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    """Append the generated part of a reference page."""
    if page.file.src_uri == "docs/reference/api.md":
        return "\n\n".join([markdown, *(part for name in MODULES for part in _api(name))])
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
    yield from (f"::: {name}.{each}" for each in module.__all__ if each not in inner)
    for each in inner:
        yield from _api(f"{name}.{each}")
