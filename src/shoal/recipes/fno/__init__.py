"""The Fourier neural operator, and the equations that it learns when it is given no data."""

from shoal.recipes.fno.burgers import burgers
from shoal.recipes.fno.darcy import darcy

__all__ = ["burgers", "darcy"]
