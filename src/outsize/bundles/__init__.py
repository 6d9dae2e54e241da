"""Saved models: an exported graph, tables that are mapped at load, and the feature encoding."""

from outsize.bundles.loading import Bundle, load
from outsize.bundles.saving import save

__all__ = ["Bundle", "load", "save"]
