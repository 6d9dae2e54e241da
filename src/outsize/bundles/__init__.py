"""Saved models: an exported graph, tables that are mapped at load, and the feature encoding."""

from outsize.bundles.bundle import Bundle, load
from outsize.bundles.publisher import Publisher
from outsize.bundles.writer import save

__all__ = ["Bundle", "Publisher", "load", "save"]
