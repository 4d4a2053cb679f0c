"""The precision matrix Z_t = lambda I + the sum of phi phi': full, diagonal, counts or a scalar.

The paper calls it M_t, and its own Z_t is this divided by the network's width.

Every form is held in float64. In float32 a sum stops growing after 2^24 terms, and nearly
collinear features lose the directions that matter.
"""

import logging
from collections.abc import Iterator, Sequence
from typing import Literal

import torch
from torch import Tensor

from lightning_bandits.core.contracts import Precision
from lightning_bandits.core.features import Factor, FactorShape
from lightning_bandits.core.linalg import (
    constant,
    dot_each,
    flat_index,
    linear,
    new_empty,
    outer_sum,
    take_rows,
)
from lightning_bandits.core.types import ALONE, Team
from lightning_bandits.errors import BanditError

Form = Literal["auto", "full", "diagonal", "scalar", "counts"]

FULL_LIMIT = 2**20
"""The most entries per seed for which `auto` means a full matrix."""

# In multiples of lambda. Beside a larger sum, float64 keeps under four digits of the prior.
_LARGEST_SQUARE = 1e12
_NOT_FINITE = (
    "Z cannot be updated: the network's features are NaN or infinite. "
    "Scale the inputs, or lower the rate."
)


def make_precision(
    form: Form, shapes: Sequence[FactorShape], lam: float, seeds: int, device: torch.device
) -> Precision:
    """Return Z_1 = lambda I for each seed.

    Args:
        form: How Z is held. `auto` is full unless that would be very large.
        shapes: The shapes of phi's factors.
        lam: The prior precision.
        seeds: How many there are.
        device: Where Z is held.
    """
    if form == "scalar":
        return ScalarPrecision(lam, seeds, device)
    if form == "counts":
        return CountPrecision(shapes, lam, seeds, device)
    shared = [shape for shape in shapes if not shape.per_item]
    full_size = count_entries("full", shared)
    if form == "auto" and full_size > FULL_LIMIT:
        logging.getLogger(__name__).warning(
            f"Z is diagonal: a full one would have {full_size:,} entries, and the default stops at "
            f"{FULL_LIMIT:,}. Set precision to full to insist."
        )
        form = "diagonal"
    if form == "diagonal" or not shared:
        return DiagonalPrecision(shapes, lam, seeds, device)
    if len(shared) == len(shapes):
        return FullPrecision(shapes, lam, seeds, device)
    return FullPrecisionWithItems(shapes, lam, seeds, device)


def count_entries(form: Form, shapes: Sequence[FactorShape]) -> int:
    """Return how many numbers one seed's Z holds."""
    if form == "scalar":
        return 1
    if form == "counts":
        return sum(shape.blocks for shape in shapes)
    blocks, width = _block_layout([shape for shape in shapes if not shape.per_item])
    full_size = blocks * width**2
    if form == "full" or (form == "auto" and full_size <= FULL_LIMIT):
        return full_size + sum(shape.size for shape in shapes if shape.per_item)
    return sum(shape.size for shape in shapes)


class FullPrecision(Precision):
    """Holds a root Q with Z^-1 = Q'Q. A variance is |Q phi|^2, which rounding cannot make negative.

    Where phi lies in one arm's block, Z is block-diagonal and each block has its own root.

    Attributes:
        root: Q, as (S, blocks, width, width).
    """

    def __init__(
        self, shapes: Sequence[FactorShape], lam: float, seeds: int, device: torch.device
    ) -> None:
        self.lam = lam
        self.blocks, self.width = _block_layout(shapes)
        self._identity = torch.eye(self.width, dtype=torch.float64, device=device)
        self.root = new_empty(self._identity, seeds, self.blocks, self.width, self.width)
        self.root.copy_(self._identity / lam**0.5)

    def variance(self, features: Sequence[Factor]) -> Tensor:
        phi = _multiply_out(features)
        dtype = phi.dtype
        root = self.root
        # Convert whichever operand is smaller. Only reading Q in float32 piles up no errors.
        if phi.shape[1] * phi.shape[2] >= self.width:
            root = root.to(dtype)
        else:
            phi = phi.double()

        index = features[0].index
        if self.blocks > 1 and index is not None:
            whitened = (take_rows(root, index) @ phi.unsqueeze(4)).squeeze(4)
        else:
            whitened = linear(phi, root.flatten(1, 2))
            if self.blocks > 1:
                whitened = whitened.squeeze(2).unflatten(2, (self.blocks, -1))
        return whitened.mul_(whitened).sum(3).to(dtype)

    def update(
        self, features: Sequence[Factor], valid: Tensor | None = None, team: Team = ALONE
    ) -> None:
        phi = _multiply_out(features).double()
        if valid is not None:
            phi = phi * valid[:, :, None, None]
        index = features[0].index if self.blocks > 1 else None
        rounds = phi.shape[1]
        # A large group costs less as one factorisation than as that many rank-one steps.
        if team.size == 1 and rounds < max(self.blocks, self.width / 4, 2):
            for row in range(rounds):
                self._add_one(phi[:, row], None if index is None else index[:, row])
        elif not self._add_by_cholesky(phi, index, team):
            self._add_by_qr(phi, index, team)

    def discount(self, keep: float) -> None:
        if keep == 0:
            self.root.copy_(self._identity / self.lam**0.5)
            return
        # For the discounted Z, Q Z Q' is keep I + (1 - keep) lambda Q Q'.
        roots = self.root.flatten(0, 1)
        prior = (1 - keep) * self.lam
        whitened = torch.baddbmm(self._identity, roots, roots.mT, beta=keep, alpha=prior)
        whitened = whitened.view_as(self.root)
        if not whitened.is_cpu:
            # This fails only where the root is NaN already, which the scores show without a wait.
            lower, _ = torch.linalg.cholesky_ex(whitened)
            self.root.copy_(torch.linalg.solve_triangular(lower, self.root, upper=False))
        elif not self._factorise(whitened):
            raise BanditError(_NOT_FINITE)

    def solve(self, vectors: Tensor) -> Tensor:
        """Return Z^-1 v for (S, blocks, width) vectors."""
        return (vectors.unsqueeze(2) @ self.root.mT @ self.root).squeeze(2)

    def tensors(self) -> list[Tensor]:
        return [self.root]

    def _add_one(self, phi: Tensor, index: Tensor | None) -> None:
        """Take Potter's rank-one step.

        With a = Q phi and s^2 = 1 + |a|^2, Q becomes Q - a a'Q / (s^2 + s).
        """
        if index is not None and not phi.is_cpu:
            self._add_one_by_gathering(phi, index)
            return
        all_roots = self.root.flatten(0, 1)
        played = None if index is None else flat_index(index, self.blocks)
        root = all_roots if played is None else all_roots.index_select(0, played)
        a = torch.bmm(phi, root.mT)
        s_squared = (a * a).sum(2, keepdim=True).add_(1)
        direction = torch.bmm(a, root).div_(s_squared + s_squared.sqrt())
        if played is None:
            all_roots.addcmul_(a.mT, direction, value=-1)
        else:
            change = torch.mul(a.mT, direction, out=root)
            all_roots.index_add_(0, played, change, alpha=-1)

    def _add_one_by_gathering(self, phi: Tensor, index: Tensor) -> None:
        """Take that step in the played block, in fewer operations but with more copying."""
        played = index[:, :, None, None].expand(-1, -1, self.width, self.width)
        root = self.root.gather(1, played).squeeze(1)
        a = torch.bmm(phi, root.mT)
        s_squared = torch.baddbmm(constant(1, a.dtype, a.device), a, a.mT)
        direction = torch.bmm(a, root).div_(s_squared + s_squared.sqrt())
        self.root.scatter_(1, played, root.addcmul_(a.mT, direction, value=-1).unsqueeze(1))

    def _add_by_cholesky(self, phi: Tensor, index: Tensor | None, team: Team) -> bool:
        """Add a group by its sum of phi phi'. Return False, with Z as it was, if that is unsafe."""
        sums = [outer_sum(rows, rows) for rows in self._rows_by_block(phi, index)]
        increment = torch.stack(sums, 1)
        team.all_reduce(increment)
        if not increment.amax() < _LARGEST_SQUARE * self.lam:
            return False
        return self._factorise(self._identity + self.root @ increment @ self.root.mT)

    def _add_by_qr(self, phi: Tensor, index: Tensor | None, team: Team) -> None:
        """Add a group without squaring it. A huge feature's square would round the others away."""
        triangles = self.root.new_zeros(team.size, *self.root.shape)
        for block, rows in enumerate(self._rows_by_block(phi, index)):
            upper = torch.linalg.qr(rows.squeeze(2), mode="r").R
            triangles[team.rank, :, block, : upper.shape[1]] = upper
        team.all_reduce(triangles)
        whitened = triangles @ self.root.mT
        stacked = torch.cat([*whitened, self._identity.expand_as(self.root)], 2)
        self._divide_root(torch.linalg.qr(stacked, mode="r").R.mT)

    def _rows_by_block(self, phi: Tensor, index: Tensor | None) -> Iterator[Tensor]:
        """Yield phi for each block, with zeros in the rounds that played another block."""
        if index is None:
            yield phi
            return
        for block in range(self.blocks):
            yield phi * (index == block).unsqueeze(3)

    def _factorise(self, whitened: Tensor) -> bool:
        """Move to the Z for which Q Z Q' is the given matrix. Return whether that succeeded."""
        lower, failed = torch.linalg.cholesky_ex(whitened)
        if failed.any():
            return False
        self._divide_root(lower)
        return True

    def _divide_root(self, lower: Tensor) -> None:
        root = torch.linalg.solve_triangular(lower, self.root, upper=False)
        if not root.isfinite().all():
            raise BanditError(_NOT_FINITE)
        self.root.copy_(root)


class _DiagonalEntries(Precision):
    """A form whose tensors are entries of Z's diagonal, each of which starts at lambda."""

    def __init__(self, lam: float, device: torch.device) -> None:
        self.lam = lam
        self._device = device

    def discount(self, keep: float) -> None:
        for values in self.tensors():
            values.sub_(self.lam).mul_(keep).add_(self.lam)

    def _prior(self, *shape: int) -> Tensor:
        return torch.full(shape, self.lam, dtype=torch.float64, device=self._device)


class DiagonalPrecision(_DiagonalEntries):
    """Holds one (S, blocks, o, i) diagonal per factor, so no candidate's gradient is ever built."""

    def __init__(
        self, shapes: Sequence[FactorShape], lam: float, seeds: int, device: torch.device
    ) -> None:
        super().__init__(lam, device)
        self.diagonals = [
            self._prior(seeds, shape.blocks, shape.outputs, shape.inputs) for shape in shapes
        ]

    def variance(self, features: Sequence[Factor], dtype: torch.dtype | None = None) -> Tensor:
        dtype = dtype or _any_tensor(features).dtype
        terms = []
        for factor, diagonal in zip(features, self.diagonals, strict=True):
            by_output = _sum_over_inputs(factor, diagonal, dtype)
            if factor.gradients is None:
                terms.append(by_output[..., 0])
            else:
                terms.append((factor.gradients.square() * by_output).sum(3))
        return sum(terms[1:], terms[0])

    def update(
        self, features: Sequence[Factor], valid: Tensor | None = None, team: Team = ALONE
    ) -> None:
        if team.size == 1:
            for factor, diagonal in zip(features, self.diagonals, strict=True):
                _add_squares(diagonal, factor, valid)
            return
        increments = [torch.zeros_like(diagonal) for diagonal in self.diagonals]
        for factor, increment in zip(features, increments, strict=True):
            _add_squares(increment, factor, valid)
        team.all_reduce(*increments)
        for diagonal, increment in zip(self.diagonals, increments, strict=True):
            diagonal += increment

    def tensors(self) -> list[Tensor]:
        return self.diagonals


def _sum_over_inputs(factor: Factor, diagonal: Tensor, dtype: torch.dtype) -> Tensor:
    """Return, as (S, B, K, o), the sum over a layer's inputs of their squares over Z's entries."""
    if factor.index is None or factor.blocks == 1:
        inverse = diagonal.to(dtype).reciprocal()
        if factor.inputs is None:
            return inverse[:, None, :, :, 0]
        sums = linear(factor.inputs.square(), inverse.flatten(1, 2))
        return sums if factor.blocks == 1 else sums.squeeze(2).unflatten(2, (factor.blocks, -1))

    # Each candidate names its block. Of a large catalogue, only the blocks in use are inverted.
    if factor.index[0].numel() < factor.blocks:
        inverse = take_rows(diagonal, factor.index).to(dtype).reciprocal()
    else:
        inverse = take_rows(diagonal.to(dtype).reciprocal(), factor.index)
    if factor.inputs is None:
        return inverse[..., 0]
    if factor.inputs.shape[2] > 1:
        return (factor.inputs.square().unsqueeze(3) * inverse).sum(4)
    sums = dot_each(factor.inputs.square(), inverse.flatten(2, 3))
    return sums.unflatten(2, inverse.shape[2:4])


def _add_squares(diagonal: Tensor, factor: Factor, valid: Tensor | None) -> None:
    """Add the squared entries of played candidates' phi to a diagonal."""
    seeds, rounds = _any_tensor([factor]).shape[:2]
    ones = diagonal.new_ones(seeds, rounds, 1, 1)
    inputs = ones if factor.inputs is None else factor.inputs.double().square()
    gradients = ones if factor.gradients is None else factor.gradients.double().square()
    if valid is not None:
        gradients = gradients * valid[:, :, None, None]
    if factor.blocks == 1:
        diagonal[:, 0].baddbmm_(gradients.squeeze(2).mT, inputs.squeeze(2))
    else:
        assert factor.index is not None
        played = flat_index(factor.index, factor.blocks)
        diagonal.flatten(0, 1).index_add_(0, played, (gradients.mT * inputs).flatten(0, 1))


class ScalarPrecision(_DiagonalEntries):
    """PlugTS-P: every observation adds the identity, so Z is one number."""

    def __init__(self, lam: float, seeds: int, device: torch.device) -> None:
        super().__init__(lam, device)
        self.value = self._prior(seeds, 1, 1)

    def variance(self, features: Sequence[Factor]) -> Tensor:
        norm = sum(factor.squared_norm() for factor in features)
        assert isinstance(norm, Tensor)
        return norm / self.value.to(norm.dtype)

    def update(
        self, features: Sequence[Factor], valid: Tensor | None = None, team: Team = ALONE
    ) -> None:
        if valid is None:
            count = torch.full_like(self.value, _any_tensor(features).shape[1])
        else:
            count = valid.sum(1).view(-1, 1, 1)
        team.all_reduce(count)
        self.value += count

    def tensors(self) -> list[Tensor]:
        return [self.value]


class CountPrecision(_DiagonalEntries):
    """PlugTS-P block by block: an observation adds the identity only to the weights that it used.

    So each arm or item with weights of its own has one number: lambda plus its plays.
    """

    def __init__(
        self, shapes: Sequence[FactorShape], lam: float, seeds: int, device: torch.device
    ) -> None:
        super().__init__(lam, device)
        self.counts = [self._prior(seeds, shape.blocks) for shape in shapes]

    def variance(self, features: Sequence[Factor]) -> Tensor:
        dtype = _any_tensor(features).dtype
        terms = []
        for factor, counts in zip(features, self.counts, strict=True):
            if factor.index is None or factor.blocks == 1:
                by_candidate = counts.unsqueeze(1)
            else:
                by_candidate = take_rows(counts, factor.index)
            terms.append(factor.squared_norm() / by_candidate.to(dtype))
        return sum(terms[1:], terms[0])

    def update(
        self, features: Sequence[Factor], valid: Tensor | None = None, team: Team = ALONE
    ) -> None:
        if valid is None:
            plays = self.counts[0].new_ones(_any_tensor(features).shape[:2])
        else:
            plays = valid.double()
        increments = []
        for factor, counts in zip(features, self.counts, strict=True):
            if factor.index is None or factor.blocks == 1:
                increment = plays.sum(1, keepdim=True)
            else:
                increment = torch.zeros_like(counts).scatter_add_(1, factor.index.squeeze(2), plays)
            increments.append(increment)
        team.all_reduce(*increments)
        for counts, increment in zip(self.counts, increments, strict=True):
            counts += increment

    def tensors(self) -> list[Tensor]:
        return self.counts


class FullPrecisionWithItems(Precision):
    """Full over the shared weights, and diagonal over those that belong to one item."""

    def __init__(
        self, shapes: Sequence[FactorShape], lam: float, seeds: int, device: torch.device
    ) -> None:
        self._shapes = list(shapes)
        shared_shapes = [shape for shape in shapes if not shape.per_item]
        item_shapes = [shape for shape in shapes if shape.per_item]
        self.shared = FullPrecision(shared_shapes, lam, seeds, device)
        self.items = DiagonalPrecision(item_shapes, lam, seeds, device)

    def variance(self, features: Sequence[Factor]) -> Tensor:
        shared, per_item = self._split(features)
        shared_variance = self.shared.variance(shared)
        return shared_variance + self.items.variance(per_item, shared_variance.dtype)

    def update(
        self, features: Sequence[Factor], valid: Tensor | None = None, team: Team = ALONE
    ) -> None:
        shared, per_item = self._split(features)
        self.shared.update(shared, valid, team)
        self.items.update(per_item, valid, team)

    def discount(self, keep: float) -> None:
        self.shared.discount(keep)
        self.items.discount(keep)

    def tensors(self) -> list[Tensor]:
        return self.shared.tensors() + self.items.tensors()

    def _split(self, features: Sequence[Factor]) -> tuple[list[Factor], list[Factor]]:
        pairs = list(zip(features, self._shapes, strict=True))
        shared = [factor for factor, shape in pairs if not shape.per_item]
        per_item = [factor for factor, shape in pairs if shape.per_item]
        return shared, per_item


def _multiply_out(features: Sequence[Factor]) -> Tensor:
    """Return phi as one vector for each candidate. A single factor stays inside its block."""
    if len(features) == 1:
        return features[0].product()
    parts = [factor.dense() for factor in features]
    shape = torch.broadcast_shapes(*(part.shape[:3] for part in parts))
    return torch.cat([part.expand(*shape, -1) for part in parts], 3)


def _block_layout(shapes: Sequence[FactorShape]) -> tuple[int, int]:
    """Return the number of diagonal blocks in a full Z, and their width."""
    if len(shapes) == 1:
        return shapes[0].blocks, shapes[0].inputs * shapes[0].outputs
    return 1, sum(shape.size for shape in shapes)


def _any_tensor(features: Sequence[Factor]) -> Tensor:
    """Return one of the factors' tensors, to read a dtype or the number of rounds from."""
    factor = features[0]
    candidates = (factor.inputs, factor.gradients, factor.index)
    return next(tensor for tensor in candidates if tensor is not None)
