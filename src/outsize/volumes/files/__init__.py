"""Volumes in files, read and written by region. Each format is one module."""

from outsize.volumes.files.formats import create_volume, open_volume
from outsize.volumes.files.reading import VolumeFile
from outsize.volumes.files.writing import VolumeWriter

__all__ = ["VolumeFile", "VolumeWriter", "create_volume", "open_volume"]
