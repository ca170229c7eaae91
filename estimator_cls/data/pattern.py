"""The made-up image that exports carry and are checked on, in place of a user's photo."""

import numpy as np

__all__ = ["pattern"]


def pattern(height: int, width: int) -> np.ndarray:
    """Draw a uint8 RGB test image of smooth waves that differ by channel.

    It is made up, yet no part of the network ignores it.
    """
    y, x = np.mgrid[:height, :width] / np.array([height, width])[:, None, None]
    waves = [np.sin(9 * x + 2 * y), np.cos(7 * y - 3 * x), np.sin(14 * x * y)]
    return np.rint(127.5 + 127.5 * np.stack(waves, axis=-1)).astype(np.uint8)
