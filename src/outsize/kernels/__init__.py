"""Compiled loops: addresses in, results written in place. Only `gpu` imports torch.

`jobs` defines each kernel's arguments, `loops` its source, and `launch` runs it. Numba is imported
only when a kernel is missing from the cache.
"""

__all__: list[str] = []
