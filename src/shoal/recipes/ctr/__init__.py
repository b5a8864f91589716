"""Click-through prediction on tabular data, with unbounded embedding tables."""

from types import ModuleType

from shoal.errors import ShoalError
from shoal.recipes.ctr.predictor import ClickPredictor
from shoal.recipes.recsys.following import Follower

__all__: list[str] = []


def _load_service() -> ModuleType:
    """Return the module of the service, which needs an extra."""
    try:
        from shoal.recipes.recsys import service
    except ImportError as error:
        raise ShoalError(
            f"shoal score needs {error.name}; install it with pip install 'shoal[serving]'."
        ) from None
    return service
