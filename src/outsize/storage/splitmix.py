"""SplitMix64 on NumPy arrays. Saved indexes and orders depend on it, so it must never change."""

import numpy as np
import numpy.typing as npt

GAMMA = 0x9E3779B97F4A7C15
"""The step from one state to the next."""


def mix(state: npt.NDArray[np.uint64]) -> npt.NDArray[np.uint64]:
    """The output for each state."""
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> np.uint64(31))
