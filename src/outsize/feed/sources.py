"""What a feed reads from: anything that can make the batch at given positions of an epoch."""

from abc import ABC, abstractmethod
from typing import Any

from outsize.feed.plan import Span
from outsize.feed.stalls import Cursor


class Source(ABC):
    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read(self, span: Span, cursor: Cursor, *, singly: bool = False) -> Any:
        """A pure function of `span`. An empty span gives a batch of the usual form without rows.

        A source that calls the user's code moves `cursor` as it goes. With `singly` it takes
        no shortcut that would hide which sample it is at.
        """

    def read_here(self, span: Span, timeout: float) -> Any:
        """`read` in the training process, which it must leave as it found it."""
        return self.read(span, _UNWATCHED)


_UNWATCHED = Cursor()
