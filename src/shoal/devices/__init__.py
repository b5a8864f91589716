"""All that differs between kinds of device."""

__all__: list[str] = []
