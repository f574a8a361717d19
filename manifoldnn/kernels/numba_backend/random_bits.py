"""SplitMix64 (Steele, Lea and Flood 2014): output i is `mix_bits(seed + i * GOLDEN_RATIO)`."""

import numpy as np
from numba.extending import register_jitable

GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)


@register_jitable
def mix_bits(state: np.uint64) -> np.uint64:
    """Return the output of a state."""
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> np.uint64(31))
