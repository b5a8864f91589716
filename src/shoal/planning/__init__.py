"""Estimates what layouts cost, and ranks them."""

from shoal.planning.dry_run import describe
from shoal.planning.estimate import Choice, Estimate, Estimator
from shoal.planning.hardware import GPUS, USABLE, Hardware, hardware_at_hand, hardware_named
from shoal.planning.search import MOST_GPUS, Search
from shoal.planning.wording import as_json, describe_plan, describe_shortage

__all__: list[str] = []
