"""On-disk tables and snapshots, against tables in memory and torch's tools."""
