"""Queue one version's requests, join those that may share a run, and give each its own rows."""

__all__: list[str] = []
