"""The server's side of HTTP/2 (RFC 9113), as much as gRPC needs: no push, and no priorities.

    connection -> frames -> streams      lifetime: timers and floods

It is our own because grpcio and h2 each spend more on a call than all the rest of the server, and
because limits can then act on a request before its body arrives.
"""

__all__: list[str] = []
