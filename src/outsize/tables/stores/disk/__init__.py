"""Tables larger than memory: hot rows in a cache that the kernels work on, the rest in segments."""

__all__: list[str] = []
