"""Draws runs and sends them to trackers, from the files in their folders."""

from shoal.report.events import Events
from shoal.report.history import History
from shoal.report.html_page import is_page, page
from shoal.report.run import FACTS, Facts, Run, describe_sources
from shoal.report.trackers import Trackers

__all__: list[str] = []
