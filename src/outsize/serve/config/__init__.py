"""Turn the operator's files into settings. Each fault names its file, and where known its line."""

__all__: list[str] = []
