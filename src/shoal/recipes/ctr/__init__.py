"""Click-through prediction on tabular data, with unbounded embedding tables."""

from shoal.recipes.ctr.predictor import ClickPredictor

__all__: list[str] = []
