"""The errors that Outsize raises on purpose. Each message names the cause and, if any, the fix.

A kind also derives from the built-in error that torch or Python raises in the same situation, so
existing `except` clauses keep working.
"""

__all__ = [
    "ArgumentError",
    "BundleError",
    "ClusterError",
    "DataError",
    "IdError",
    "OutOfMemoryError",
    "OutsizeError",
    "StorageError",
    "UnsupportedError",
]


class OutsizeError(Exception):
    """The base of every error below."""


class ArgumentError(OutsizeError, ValueError):
    """An argument, flag or input tensor has a value that makes no sense."""


class IdError(OutsizeError, IndexError):
    """An id lies outside its table."""


class DataError(OutsizeError, ValueError):
    """An input file, a sample or a raw value cannot be read."""


class BundleError(OutsizeError):
    """A model cannot be saved, or a saved one is missing, damaged or too new."""


class StorageError(OutsizeError):
    """A snapshot, an on-disk table or a scratch file cannot be written, or is damaged or in use."""


class ClusterError(OutsizeError, RuntimeError):
    """A worker failed, stopped answering, or disagrees with another about what comes next."""


class OutOfMemoryError(OutsizeError, MemoryError):
    """An allocation was refused before it could get the process killed."""


class UnsupportedError(OutsizeError, NotImplementedError):
    """The request is meaningful, but Outsize would not carry it out correctly."""
