"""Exact tiled and split execution of convolutional networks."""
