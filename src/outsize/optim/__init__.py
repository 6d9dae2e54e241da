"""Optimizers that update tables with kernels, and every other parameter with torch's own code."""

from outsize.optim.adagrad import Adagrad, RowwiseAdagrad
from outsize.optim.adam import Adam, AdamW
from outsize.optim.sgd import SGD

__all__ = ["SGD", "Adagrad", "Adam", "AdamW", "RowwiseAdagrad"]
