"""The model server. Its public face is `outsize serve`, with its flags, config files and routes.

    rest, rpc -> codecs -> service -> versions -> batching -> processes -> formats
    listen       decode    route      load, swap  queue, join  isolate      run

`rpc` stands on `http2`. Both ports accept through `listening`, and each request is a `call`.

The server's own process imports no framework, and runs on one event loop, so it needs no locks.
Models run in processes of their own, and so does the decoding of large requests.
"""

__all__: list[str] = []
