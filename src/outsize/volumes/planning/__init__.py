"""Decide what to keep, what to compute again, and in which tiles. Nothing here runs a model."""
