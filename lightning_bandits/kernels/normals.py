"""The numbers of `torch.randn` on a CPU, up to rounding, in loops that a compiler can vectorise.

PyTorch takes them from its Mersenne Twister one at a time, which would be a sixth of a replay's work.
"""

import math

import numpy as np

from lightning_bandits.kernels.jit import kernel, part

_WORDS, _LAG = 624, 397
_u32, _f32 = np.uint32, np.float32
# Taylor series in the square of their argument, highest power first: atanh(x) / x, sin(x) / x and cos(x).
_ATANH = tuple(_f32(1 / n) for n in range(9, 0, -2))
_SINE = tuple(_f32((-1) ** (n // 2) / math.factorial(n)) for n in range(11, 0, -2))
_COSINE = tuple(_f32((-1) ** (n // 2) / math.factorial(n)) for n in range(12, -1, -2))


@kernel
def normals(seed: int, count: int) -> np.ndarray:
    """`count` must be a multiple of 16."""
    # The twister's state is its latest words, so here they are simply all kept.
    words, word = np.empty(_WORDS + count, np.uint32), seed & 0xFFFFFFFF
    for at in range(_WORDS):
        words[at] = word
        word = (1812433253 * (word ^ (word >> 30)) + at + 1) & 0xFFFFFFFF
    for start in range(0, count, 224):  # fewer than _WORDS - _LAG at a time, so that none depends on another
        _twist(words[start:], words[start + _WORDS : start + _WORDS + 224])
    # PyTorch pairs number j of every sixteen with number j + 8. Here each half of the pairs lies together.
    pairs, numbers, half = np.empty(count, np.uint32), np.empty(count, np.float32), count // 2
    _regroup(words[_WORDS:].view(np.uint64), pairs.view(np.uint64), False)
    results = words[:count].view(np.float32)
    _box_muller(pairs[:half], pairs[half:], results[:half], results[half:])
    _regroup(numbers.view(np.uint64), results.view(np.uint64), True)
    return numbers


@part
def _regroup(mixed: np.ndarray, apart: np.ndarray, back: bool) -> None:
    """Move numbers, two at a time, from alternating runs of eight to two long runs, or `back`."""
    for run in range(len(mixed) // 4):
        here, there = mixed[4 * run :], apart[run % 2 * (len(apart) // 2) + run // 2 * 4 :]
        source, target = (there, here) if back else (here, there)
        target[0], target[1], target[2], target[3] = source[0], source[1], source[2], source[3]


@part
def _twist(old: np.ndarray, new: np.ndarray) -> None:
    following, lagged = old[1:], old[_LAG:]
    for at in range(len(new)):
        joined = _u32((old[at] & _u32(0x80000000)) | (following[at] & _u32(0x7FFFFFFF)))
        new[at] = lagged[at] ^ (joined >> _u32(1)) ^ (_u32(0x9908B0DF) if joined & _u32(1) else _u32(0))


@part
def _uniform(word: np.uint32) -> np.float32:
    word = _u32(word ^ (word >> _u32(11)))
    word = _u32(word ^ ((word << _u32(7)) & _u32(0x9D2C5680)))
    word = _u32(word ^ ((word << _u32(15)) & _u32(0xEFC60000)))
    return _f32(np.int32((word ^ (word >> _u32(18))) & _u32(0xFFFFFF))) * _f32(2**-24)


@part
def _box_muller(for_radius: np.ndarray, for_angle: np.ndarray, across: np.ndarray, up: np.ndarray) -> None:
    for at in range(len(across)):
        radius = np.sqrt(_f32(-2) * _log(_f32(1) - _uniform(for_radius[at])))
        # The series need a small argument: half of the angle from pi, which the double-angle rules undo.
        half = _f32(math.pi) * (_uniform(for_angle[at]) - _f32(0.5))
        sine, cosine = half * _series(_SINE, half * half), _series(_COSINE, half * half)
        across[at], up[at] = radius * (sine * sine - cosine * cosine), _f32(-2) * radius * sine * cosine


@part
def _log(value: np.float32) -> np.float32:
    """For a value of 2^power times a rest between sqrt(1/2) and sqrt(2)."""
    bits = _f32(value).view(np.int32)
    power = np.int32(np.int32(bits - np.int32(0x3F3504F3)) >> np.int32(23))
    rest = np.int32(bits - (power << np.int32(23))).view(np.float32)
    ratio = (rest - _f32(1)) / (rest + _f32(1))
    return _f32(power) * _f32(math.log(2)) + _f32(2) * ratio * _series(_ATANH, ratio * ratio)


@part
def _series(terms: tuple[np.float32, ...], square: np.float32) -> np.float32:
    value = _f32(0)
    for term in terms:
        value = value * square + term
    return value
