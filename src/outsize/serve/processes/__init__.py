"""Child processes: one for each instance of a model, and a few for large requests' codecs.

    server --spawns--> template (imports one framework, once) --forks--> child

A child shares its template's pages and starts in milliseconds. The server holds two sockets to it:
a channel for calls, and a leash, whose closing makes the template kill it.
"""

__all__: list[str] = []
