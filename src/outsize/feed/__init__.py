"""Record files, feature encoding and sample order."""

__all__: list[str] = []
