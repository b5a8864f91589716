"""What ctr and rec share: a table and its servers, exports, deltas, and the HTTP service."""

from types import ModuleType

from shoal.errors import ShoalError
from shoal.recipes.recsys.following import Follower
from shoal.recipes.recsys.predictor import recipe_at

__all__: list[str] = []


def load_service() -> ModuleType:
    """Return the module of the service, which needs an extra."""
    try:
        from shoal.recipes.recsys import service
    except ImportError as error:
        raise ShoalError(
            f"shoal score needs {error.name}; install it with pip install 'shoal[serving]'."
        ) from None
    return service
