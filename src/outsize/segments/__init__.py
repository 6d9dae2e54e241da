"""Rows in files: what snapshots and on-disk tables are made of. docs/formats.md has the bytes.

A segment maps sorted ids to records, and never changes once written, so folders share it by hard
links. A chain is a list of segments in which the newest record of an id counts.
"""

__all__: list[str] = []
