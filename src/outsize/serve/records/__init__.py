"""What the server writes down about its requests. None of it may fail or delay one.

`visits` has the access log and the traces, `samples` the request logs, and `spool` their files.
"""

__all__: list[str] = []
