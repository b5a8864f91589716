"""Draws runs, from the files in their folders."""

from shoal.report._events import Events
from shoal.report._page import page, replace_file
from shoal.report._run import FACTS, Run

__all__: list[str] = []
