"""The mesh, collectives, placements, gradient reduction and clipping."""

__all__: list[str] = []
