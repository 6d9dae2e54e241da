"""Batches for training: their order, reading ahead, and datasets of records and images."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from outsize.feed.caffe import CaffeLMDB
    from outsize.feed.feed import Feed
    from outsize.feed.images import ImageFolder
    from outsize.feed.records.dataset import Records

__all__ = ["CaffeLMDB", "Feed", "ImageFolder", "Records"]

# Imported on use, since the server and the command line need parts of this package without torch.
_MODULES = {
    "CaffeLMDB": "caffe",
    "Feed": "feed",
    "ImageFolder": "images",
    "Records": "records.dataset",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
