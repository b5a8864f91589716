"""Estimates what layouts cost, and ranks them."""

from shoal.planning.dry_run import describe
from shoal.planning.estimate import Choice, Estimate, Estimator
from shoal.planning.hardware import CARDS, USABLE, Card, card_at_hand, card_named
from shoal.planning.search import MOST_CARDS, Search
from shoal.planning.wording import as_json, describe_plan, describe_shortage

__all__: list[str] = []
