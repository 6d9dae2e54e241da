"""Train and serve PyTorch models whose tensors are too big for the usual tools."""

from outsize.errors import OutsizeError

__all__ = ["OutsizeError", "__version__"]
__version__ = "0.2.0"
