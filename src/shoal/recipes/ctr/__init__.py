"""Click-through prediction on tabular data, with unbounded embedding tables."""

from typing import Any

from shoal.errors import ShoalError
from shoal.recipes.ctr._following import Follower
from shoal.recipes.ctr._predictor import ClickPredictor

__all__: list[str] = []


def _load_service() -> Any:
    """uvicorn, and the function that makes its application."""
    try:
        import uvicorn

        from shoal.recipes.ctr._service import application
    except ImportError:
        raise ShoalError(
            "shoal score needs a web server; install it with pip install 'shoal[serving]'."
        ) from None
    return uvicorn, application
