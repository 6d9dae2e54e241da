"""Run and train convolutional networks on volumes of any size, exactly, in bounded memory."""

from outsize.volumes.applying import apply, plan
from outsize.volumes.plans import Plan
from outsize.volumes.tiled import Tiled

__all__ = ["Plan", "Tiled", "apply", "plan"]
