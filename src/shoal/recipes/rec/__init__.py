"""Each user's next item, learned from a log of events, with unbounded embedding tables."""

from shoal.recipes.rec.recommender import Recommender

__all__: list[str] = []
