"""Estimates what layouts cost, and ranks them."""

from shoal.planning._cards import CARDS, USABLE, Card, card_at_hand, card_named
from shoal.planning._dry_run import describe
from shoal.planning._estimate import Choice, Estimate, Estimator
from shoal.planning._search import MOST_CARDS, Search
from shoal.planning._wording import as_json, describe_plan, describe_shortage

__all__: list[str] = []
