"""Private random streams, one per seed. The global generator is never touched."""

import hashlib
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

Numbers = TypeVar("Numbers", Tensor, np.ndarray)

# Numbers are drawn ahead in blocks, so that a round costs one slice and no call to a generator.
_BLOCK_SIZE = 4096
_DTYPES = {"normal": torch.float32, "uniform": torch.float64, "bits": torch.int16}


def generator(seed: int, name: str) -> torch.Generator:
    """Return a CPU generator that depends on nothing but the seed and the stream's name."""
    return torch.Generator("cpu").manual_seed(_hash(seed, name))


def _hash(seed: int, name: str) -> int:
    return int.from_bytes(hashlib.blake2b(f"{seed}/{name}".encode(), digest_size=7).digest())


class Draws(ABC, Generic[Numbers]):
    """A source of random tensors or arrays. Each draw has the shape (S, *shape)."""

    def normal(self, *shape: int) -> Numbers:
        """Draw standard normal numbers, in float32.

        Args:
            shape: The shape of each seed's numbers.
        """
        return self.take("normal", shape)

    def uniform(self, *shape: int) -> Numbers:
        """Draw numbers from [0, 1), in float64.

        Args:
            shape: The shape of each seed's numbers.
        """
        return self.take("uniform", shape)

    def chance(self, probability: float, *shape: int) -> Numbers:
        """Draw booleans.

        Args:
            probability: That of True. It is rounded to a multiple of 2^-16, since dropout needs
                many draws and little precision.
            shape: The shape of each seed's booleans.
        """
        highest_true = round(probability * 2**16) - 2**15 - 1
        return self.take("bits", shape) <= highest_true

    @abstractmethod
    def take(self, kind: str, shape: tuple[int, ...]) -> Numbers:
        """Return the stream's next numbers of one kind: normal, uniform or bits."""


@dataclass(slots=True)
class _Block:
    """The numbers of one kind that have been drawn ahead, and how many of them are used up."""

    number: int = 0
    size: int = 0
    used: int = 0
    array: np.ndarray | None = None
    tensor: Tensor | None = None


class Randomness(Draws[Tensor]):
    """A random stream for each seed. A seed gets the same numbers on any device, beside any others.

    Block n of a stream is a function of the seed, the name and n, so the state is a few integers.

    Args:
        seeds: One for each row of a draw.
        name: What tells this stream from the others of the same seeds.
        device: Where the drawn tensors are.
    """

    def __init__(self, seeds: Sequence[int], name: str, device: torch.device | str = "cpu") -> None:
        self.seeds = list(seeds)
        self.name = name
        self.device = torch.device(device)
        self._blocks = {kind: _Block() for kind in _DTYPES}

    def fork(self, label: object) -> "Randomness":
        """Return an independent stream, and do not advance this one.

        Args:
            label: What names the new stream. The same label gives the same numbers.
        """
        return Randomness(self.seeds, f"{self.name}/{label}", self.device)

    @property
    def arrays(self) -> Draws[np.ndarray]:
        """The same stream as NumPy arrays, which cost a round far less than tensors do."""
        return _ArrayDraws(self)

    def take(self, kind: str, shape: tuple[int, ...]) -> Tensor:
        count = math.prod(shape)
        block = self._advance(kind, count)
        if block.tensor is None:
            block.tensor = torch.from_numpy(block.array).to(self.device, non_blocking=True)
        return block.tensor.narrow(1, block.used - count, count).view(len(self.seeds), *shape)

    def take_array(self, kind: str, shape: tuple[int, ...]) -> np.ndarray:
        """Do what `take` does, on the host."""
        count = math.prod(shape)
        block = self._advance(kind, count)
        assert block.array is not None
        return block.array[:, block.used - count : block.used].reshape(len(self.seeds), *shape)

    def mask(self, probability: float, shape: tuple[int, ...], rounds_axis: int) -> Tensor:
        """Do what `chance` does, for a shape that has the rounds on any axis."""
        if math.prod(shape) <= _BLOCK_SIZE or self.device.type == "cpu":
            return self.chance(probability, *shape)
        return _upload_booleans(self.arrays.chance(probability, *shape), self.device)

    def state_dict(self) -> dict[str, Any]:
        return {
            kind: [block.number, block.size, block.used] for kind, block in self._blocks.items()
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._blocks = {kind: _Block(*state[kind]) for kind in _DTYPES}

    def _advance(self, kind: str, count: int) -> _Block:
        """Use up so many numbers, and return the block that now ends its used part with them."""
        block = self._blocks[kind]
        if block.used + count > block.size:
            # Bits are drawn four 16-bit numbers at a time.
            size = max(_BLOCK_SIZE, 4 * math.ceil(count / 4))
            block = _Block(block.number + 1, size)
            self._blocks[kind] = block
        if block.array is None:
            block.array = self._draw_block(kind, block.number, block.size)
        block.used += count
        return block

    def _draw_block(self, kind: str, number: int, size: int) -> np.ndarray:
        numbers = torch.empty(len(self.seeds), size, dtype=_DTYPES[kind], device="cpu")
        source = torch.Generator("cpu")
        for row, seed in zip(numbers.unbind(), self.seeds, strict=True):
            source.manual_seed(_hash(seed, f"{self.name}/{kind}/{number}"))
            if kind == "normal":
                row.normal_(generator=source)
            elif kind == "uniform":
                row.uniform_(generator=source)
            else:
                row.view(torch.int64).random_(-(2**63), None, generator=source)
        return numbers.numpy()


class JoinedRandomness(Randomness):
    """Draws for a run of rounds at once what each chunk of them would draw from its own stream.

    Args:
        streams: One for each chunk.
        rounds: How many rounds each chunk has. They are on the first axis of a draw's shape.
    """

    def __init__(self, streams: Sequence[Randomness], rounds: Sequence[int]) -> None:
        super().__init__(streams[0].seeds, streams[0].name, streams[0].device)
        self._streams = streams
        self._rounds = rounds

    def take(self, kind: str, shape: tuple[int, ...]) -> Tensor:
        return torch.from_numpy(self.take_array(kind, shape)).to(self.device, non_blocking=True)

    def take_array(self, kind: str, shape: tuple[int, ...]) -> np.ndarray:
        parts = [stream.take_array(kind, own) for stream, own in self._split(shape, 0)]
        return np.concatenate(parts, 1)

    def mask(self, probability: float, shape: tuple[int, ...], rounds_axis: int) -> Tensor:
        chunks = self._split(shape, rounds_axis)
        parts = [stream.arrays.chance(probability, *own) for stream, own in chunks]
        return _upload_booleans(np.concatenate(parts, 1 + rounds_axis), self.device)

    def _split(
        self, shape: tuple[int, ...], rounds_axis: int
    ) -> Iterator[tuple[Randomness, tuple[int, ...]]]:
        for stream, rounds in zip(self._streams, self._rounds, strict=True):
            yield stream, (*shape[:rounds_axis], rounds, *shape[rounds_axis + 1 :])


def _upload_booleans(values: np.ndarray, device: torch.device) -> Tensor:
    """Send them as one bit each, which is a sixteenth of the numbers that they were drawn from."""
    packed = torch.from_numpy(np.packbits(values, bitorder="little")).to(device, non_blocking=True)
    shifts = torch.arange(8, dtype=torch.uint8, device=device)
    bits = (packed.unsqueeze(1) >> shifts).bitwise_and_(1).view(torch.bool)
    return bits.flatten()[: values.size].view(values.shape)


class _ArrayDraws(Draws[np.ndarray]):
    def __init__(self, stream: Randomness) -> None:
        self._stream = stream

    def take(self, kind: str, shape: tuple[int, ...]) -> np.ndarray:
        return self._stream.take_array(kind, shape)


@dataclass(frozen=True)
class Dropout:
    """Dropout whose masks come from a private stream.

    Args:
        rate: The share of units that are dropped.
        random: The stream.
    """

    rate: float
    random: Randomness

    def __call__(self, hidden: Tensor) -> Tensor:
        _, rounds, candidates, width = hidden.shape
        kept = self.kept(rounds, candidates, width, by_unit=hidden.stride(3) != 1)
        return (hidden * kept).div_(1 - self.rate)

    def kept(self, rounds: int, candidates: int, width: int, *, by_unit: bool) -> Tensor:
        """Draw an (S, B, K, width) mask.

        It must lie in memory as the values do, unit by unit or not, or their product is slow.
        """
        if by_unit:
            shape = (width, rounds, candidates)
            return self.random.mask(1 - self.rate, shape, rounds_axis=1).movedim(1, 3)
        return self.random.mask(1 - self.rate, (rounds, candidates, width), rounds_axis=0)

    def as_array(self, *shape: int) -> np.ndarray:
        """Draw a mask on the host, with its axes in the order in which they lie in memory."""
        return self.random.arrays.chance(1 - self.rate, *shape)


class KeyedDropout(Dropout):
    """Dropout for steps on the whole history, where drawing each entry of a mask takes too long.

    Each row and each unit draws an odd 32-bit key. The unit is kept in that row if the keys'
    product, cut to 32 bits, is low enough. Multiplying by an odd number only permutes the odd
    numbers. So a row's units are kept independently of each other, and so are a unit's rows.
    """

    @property
    def highest_kept(self) -> int:
        """The highest signed product that is kept."""
        return round((1 - self.rate) * 2**32) - 2**31 - 1

    def keys(self, rows: int, width: int) -> tuple[np.ndarray, np.ndarray]:
        """Draw the rows' (S, rows) keys and the units' (S, width) keys."""
        keys = self.random.take_array("bits", (2 * (rows + width),)).view(np.int32)
        return keys[:, :rows] | 1, keys[:, rows:] | 1

    def kept(self, rounds: int, candidates: int, width: int, *, by_unit: bool) -> Tensor:
        row_keys, unit_keys = (
            torch.from_numpy(keys).to(self.random.device, non_blocking=True)
            for keys in self.keys(rounds * candidates, width)
        )
        products = row_keys.unsqueeze(2) * unit_keys.unsqueeze(1)
        return (products <= self.highest_kept).unflatten(1, (rounds, candidates))
