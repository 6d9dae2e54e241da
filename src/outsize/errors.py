"""The errors that Outsize raises on purpose. Each message names the cause and, if any, the fix.

A kind also derives from the built-in error that torch or Python raises in the same situation, so
existing `except` clauses keep working.
"""

__all__ = [
    "ArgumentError",
    "BundleError",
    "DataError",
    "IdError",
    "OutOfMemoryError",
    "OutsizeError",
    "UnsupportedError",
]


class OutsizeError(Exception):
    """The base of every error below."""


class ArgumentError(OutsizeError, ValueError):
    """An argument, flag or input tensor has a value that makes no sense."""


class IdError(OutsizeError, IndexError):
    """An id lies outside its table."""


class DataError(OutsizeError, ValueError):
    """A record file or a raw value cannot be read."""


class BundleError(OutsizeError):
    """A model cannot be saved, or a saved one is missing, damaged or too new."""


class OutOfMemoryError(OutsizeError, MemoryError):
    """An allocation was refused before it could get the process killed."""


class UnsupportedError(OutsizeError, NotImplementedError):
    """The request is meaningful, but Outsize would not carry it out correctly."""
