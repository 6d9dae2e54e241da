"""The HTTP port: `listener` accepts, reads and writes, and `routes` answers."""

__all__: list[str] = []
