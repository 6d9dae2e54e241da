"""The training loop, its metrics and the built-in models."""

__all__: list[str] = []
