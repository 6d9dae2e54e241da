"""The HTTP port: `listener` accepts, `connection` reads and writes, `routes` picks a handler."""

__all__: list[str] = []
