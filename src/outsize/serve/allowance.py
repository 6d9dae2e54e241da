"""Bound the memory that all the requests in progress hold between them."""

from outsize.serve.codes import Code, ServingError


class Allowance:
    def __init__(self, nbytes: int) -> None:
        self.left = nbytes

    def take(self, nbytes: int) -> None:
        if nbytes > self.left:
            raise ServingError(Code.UNAVAILABLE, "the server is at its --max_queued_bytes.")
        self.left -= nbytes

    def give_back(self, nbytes: int) -> None:
        self.left += nbytes
