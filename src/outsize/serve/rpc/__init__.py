"""The gRPC port. Handlers take and return bytes, so only `listener` knows the transport."""

from collections.abc import Awaitable, Callable

from outsize.serve.call import Call

__all__: list[str] = []

Handler = Callable[[Call, bytes], Awaitable[bytes]]
