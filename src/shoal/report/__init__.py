"""Draws runs, from the files in their folders."""

from shoal.report._events import Events
from shoal.report._page import is_page, page
from shoal.report._run import FACTS, Facts, Run

__all__: list[str] = []
