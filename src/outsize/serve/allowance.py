"""Bound the memory that all the requests in progress hold between them."""

from outsize.serve.codes import Code, ServingError


class Allowance:
    def __init__(self, nbytes: int) -> None:
        self.left = nbytes

    def take(self, nbytes: int) -> None:
        if nbytes > self.left:
            raise _full()
        self.left -= nbytes

    def check(self, nbytes: int) -> None:
        """Refuse what is announced and would not fit. To reserve it would let words use it up."""
        if nbytes > self.left:
            raise _full()

    def overdraw(self, nbytes: int) -> None:
        """For what exists already, such as a reply that its client is slow to take."""
        self.left -= nbytes

    def give_back(self, nbytes: int) -> None:
        self.left += nbytes


def _full() -> ServingError:
    return ServingError(Code.UNAVAILABLE, "the server is at its --max_queued_bytes.")
