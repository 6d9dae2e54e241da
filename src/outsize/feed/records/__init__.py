"""Stream a record file (delimited text, JSON Lines or Parquet) in blocks of rows."""
