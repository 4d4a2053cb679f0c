"""Large arrays in memory that was used before. A partition's fresh pages can cost a sixth of replaying it."""

import math
import weakref
from collections import deque

import numpy as np
from numpy.typing import DTypeLike

_spare: deque[np.ndarray] = deque(maxlen=1)


def empty(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """`np.empty`, whose memory is kept for the next call once nothing refers to it."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    try:
        memory = _spare.pop()
    except IndexError:
        memory = np.empty(size, np.uint8)
    memory = memory if len(memory) == size else np.empty(size, np.uint8)
    # Views refer to the first array above a buffer, so this one lives for as long as any of them does.
    array = np.frombuffer(memory.data, dtype)
    weakref.finalize(array, _spare.append, memory)
    return array.reshape(shape)
