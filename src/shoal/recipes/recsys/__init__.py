"""What ctr and rec share: a table and its servers, exports, deltas, and the HTTP service."""

__all__: list[str] = []
