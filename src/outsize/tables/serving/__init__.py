"""Read-only tables of a bundle that are not one mapped matrix."""

__all__: list[str] = []
