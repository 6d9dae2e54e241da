"""Embedding tables that replace torch's, on compiled kernels."""

from outsize.tables.collection import EmbeddingBagCollection
from outsize.tables.modules import Embedding, EmbeddingBag

__all__ = ["Embedding", "EmbeddingBag", "EmbeddingBagCollection"]
