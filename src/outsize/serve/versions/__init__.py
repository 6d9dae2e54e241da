"""From numbered folders to running versions: `source` finds, `policy` decides, `model` acts."""

__all__: list[str] = []
