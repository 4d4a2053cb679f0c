"""Memory for the tensors that a round reads all over: the history and Z."""

import math

import numpy as np
import torch
from torch import Tensor

_HUGE = 2**22  # bytes, from which NumPy asks Linux for huge pages
_ALIGNMENT = 64  # torch's own. Some sums round by where their numbers lie.


def new_empty(like: Tensor, *shape: int) -> Tensor:
    """`like.new_empty`. A large one on a CPU is NumPy's, for its huge pages: they save many seeds a twentieth."""
    size = math.prod(shape) * like.element_size()
    if not like.is_cpu or size < _HUGE:
        return like.new_empty(shape)
    room = np.empty(size + _ALIGNMENT, np.uint8)
    start = -room.ctypes.data % _ALIGNMENT
    return torch.from_numpy(room[start : start + size]).view(like.dtype).view(shape)
