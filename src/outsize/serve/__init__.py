"""The model server. Its public face is `outsize serve`, with its flags and routes.

source -> policy -> model -> worker -> formats      versions on disk become loaded models
rest -> service -> worker                           a protocol is a codec over one call

Only `formats` imports a framework. Everything else runs on one event loop and needs no locks.
"""

__all__: list[str] = []
