"""Why a request or a load failed, in the terms that every protocol shares."""

import logging
from enum import IntEnum

from outsize.errors import OutsizeError

log = logging.getLogger(__name__)


class Code(IntEnum):
    """The canonical status codes, numbered as in gRPC."""

    OK = 0
    CANCELLED = 1
    UNKNOWN = 2
    INVALID_ARGUMENT = 3
    DEADLINE_EXCEEDED = 4
    NOT_FOUND = 5
    ALREADY_EXISTS = 6
    PERMISSION_DENIED = 7
    RESOURCE_EXHAUSTED = 8
    FAILED_PRECONDITION = 9
    ABORTED = 10
    OUT_OF_RANGE = 11
    UNIMPLEMENTED = 12
    INTERNAL = 13
    UNAVAILABLE = 14
    DATA_LOSS = 15
    UNAUTHENTICATED = 16


class ServingError(OutsizeError):
    """Its message is meant for the client."""

    def __init__(self, code: Code, message: str) -> None:
        super().__init__(code, message)
        self.code, self.message = code, message

    def __str__(self) -> str:
        return self.message


class TooLargeError(ServingError):
    def __init__(self, what: str, limit: int) -> None:
        super().__init__(
            Code.RESOURCE_EXHAUSTED,
            f"{what} is over the limit of {limit:,} bytes. Send fewer rows, or start the server "
            "with a higher --max_request_bytes.",
        )
        self.args = what, limit  # For pickle.


class KilledError(ServingError):
    """A process was killed from outside, as for lack of memory. Its work may be blameless."""


def invalid(message: str) -> ServingError:
    return ServingError(Code.INVALID_ARGUMENT, message)


def quoted(value: object, length: int = 80) -> str:
    """A client's text as a message echoes it: short, and with no control characters."""
    text = str(value)
    return '"' + repr(text[:length])[1:-1] + ('..."' if len(text) > length else '"')


def explained(error: BaseException) -> ServingError:
    """`error` as a client may see it. The details of an unforeseen one go only to the log."""
    if isinstance(error, ServingError):
        return error
    log.error("a request failed unexpectedly", exc_info=error)
    return ServingError(Code.INTERNAL, "the server failed unexpectedly. Its log has the cause.")


def one_line(text: str) -> str:
    """Text from a model or a file, made safe for a log or a header."""
    return "".join(c if c.isprintable() else " " for c in text[:2000])
