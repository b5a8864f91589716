"""Draws runs, from the files in their folders."""

from shoal.report.events import Events
from shoal.report.html_page import is_page, page
from shoal.report.run import FACTS, Facts, Run

__all__: list[str] = []
