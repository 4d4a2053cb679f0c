"""The posterior of the items' effects and of the shared terms.

    score = the ranker's output + u[item] . c + theta . x

c holds a 1 and the row's segments, so u has the item's own effect and its effect in each segment.
x holds the shared terms. Each reward becomes a weighted least-squares row (r, x). That is exact
under the squared loss, and one Newton step from the current score under the logistic loss.

Each item's u is eliminated from the normal equations, which leaves a small system for theta. So a
reward costs the same however many items there are.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_bandits.serving.effects.items import ItemIndex, with_room
from lightning_bandits.serving.effects.priors import Priors
from lightning_bandits.serving.effects.terms import ItemKeys, Rows, Terms

# The columns of an item's notes.
_REWARDS_THEN = 0  # the number of rewards when its sums were last brought up to date
_DRIFT_THEN = 1  # the drift by then
_PRIOR_SHARE = 2  # how much of its prior precision drift has left
_TRAINED_WEIGHT = 3  # the part of its weight that is from rows that the ranker was trained on
_TRAINED_SUM = 4  # their weighted residual
_RECENT = slice(5, 11)  # for each of two spans: its recent errors, their variance and squares
_NOTES = 11

_SMALLEST_WEIGHT = 1e-6
# A great surprise has almost no curvature, and Newton's step from it would diverge.
_LONGEST_LOGIT_STEP = 20.0
# A slope that was learned from nearly equal values can put another item's logit in the hundreds.
# A row that was linearised there would stay in the sums, and ruin every later score.
_LARGEST_LOGIT = 15.0
_LONGEST_BLOCK = 64
_VALUES_AT_ONCE = 2**13

_RECENT_SPANS = (64, 512)  # in rewards of the item
_SURPRISES = np.array([4.5, 3.3])
"""Deviations, for each span. The short one is asked more often, and its false alarms cost more."""
_SHARED_DRIFT = 0.5
"""When one item has changed, the others may have too, by this share of the variance."""
_LARGEST_DRIFT = 1.0

_KNOWN_PER_WEIGHT = 0.25  # An item is half known from 80 training rows that click at 5%.


class Estimate(NamedTuple):
    """The posterior of K candidates' scores. Variances are in units of the noise's."""

    correction: np.ndarray
    """What is added to the ranker's output."""
    item_variance: np.ndarray
    shared_variance: np.ndarray | None
    """Terms that move all the candidates alike are left out: they are no reason to try one.

    It is None if there are no others.
    """


class Effects:
    """Learns from rewards in order.

    A reward moves its own item at once. After each block of rewards theta is solved for, and the
    priors are estimated again. Where a block ends depends only on the count of rewards. So the
    same rewards in the same order give the same posterior, however they are batched.

    Args:
        logistic: Whether the scores are logits.
        discount: The share of the evidence that is kept at each reward.
    """

    def __init__(self, logistic: bool, discount: float = 1.0) -> None:
        self.logistic = logistic
        self.discount = discount
        self.terms = Terms()
        self.priors = Priors(logistic)

        # These have a row for each number of the index. Row 0 stands for items never shown.
        self.index = ItemIndex()
        self._grams = np.zeros((1, 1, 1))
        """The sum of weight * c'c."""
        self._sums = np.zeros((1, 1, 2))
        """The sum of weight * c'(r, x)."""
        self._variances = np.zeros((1, 1))
        """The prior variances with which u was last eliminated from the system."""
        self._evidence = np.zeros((1, 2, 1))
        """What the item adds to the two sums of MacKay's rule."""
        self._notes = np.zeros((1, _NOTES))
        self._notes[0, _PRIOR_SHARE] = 1.0

        self._system = np.zeros((2, 2))
        """The sum of weight * (r, x)'(r, x), less what the items' effects explain."""
        self._total_evidence = np.zeros((2, 1))
        self._weighted_count = 0.0
        self._count = 0
        self._block_start = 0
        self._block_end = 1
        self._next_to_revisit = 0
        self._touched: set[int] = set()
        self.drift = 0.0
        """The variance that every item's effect has gained since the start."""

        self.noise = 1.0
        """The variance of a reward around its expectation."""
        self._residual_map = np.array([1.0, 0.0])
        """(1, -theta). Its product with a row (r, x) is what the shared terms leave of r."""
        self._root = np.zeros((2, 0))
        """A square root of the covariance of the terms that are worth exploring."""
        self._local_variances = self.priors.local(self.terms)
        self._solve()

    @property
    def item_prior(self) -> float:
        """The prior variance of an item's own effect."""
        return self._local_variances.item(0)

    def estimate(self, rows: Rows) -> Estimate:
        """Return the posterior of the candidates' scores."""
        numbers = self.index.find(rows.items)
        context, features = self.terms.encode(rows)
        context = self.terms.context.limited(context)
        design = self._design(numbers, context, self.terms.features.limited(features))
        explained, item_variance = self._explained(numbers, context)
        return _combine(design - explained, item_variance, self._residual_map, self._root)

    def item_effects(self, items: ItemKeys) -> tuple[np.ndarray, np.ndarray]:
        """Return the items' own effects, and their variances."""
        explained, variances = self._explained_alone(self.index.find(items))
        return explained @ self._residual_map, variances

    def traceable(self, items: ItemKeys) -> Callable[[Tensor, dict[str, Tensor]], Estimate]:
        """Return `estimate` in torch, for rows without segments.

        It takes indices of `items`, and the rows' vectors.
        """
        numbers = self.index.find(items)
        explained, variances = map(torch.from_numpy, self._explained_alone(numbers))
        scales = torch.from_numpy(self._term_scales(numbers))
        residual_map = torch.from_numpy(self._residual_map)
        root = torch.from_numpy(self._root)
        terms = self.terms

        def estimate(indices: Tensor, vectors: dict[str, Tensor]) -> Estimate:
            identity = torch.eye(len(residual_map), dtype=torch.float64)
            design = identity[1].expand(indices.shape[0], -1)
            for key, values in vectors.items():
                columns = terms.columns_of(key, values.shape[1])
                if columns is not None:
                    centred = values - torch.from_numpy(terms.centres[columns])
                    limits = torch.from_numpy(terms.features.limits[columns])
                    centred = centred.minimum(limits).maximum(-limits)
                    design = design + centred @ identity[1:][columns]
            unexplained = design * scales[indices] - explained[indices]
            return _combine(unexplained, variances[indices], residual_map, root)

        return estimate

    def position_effects(self, positions: np.ndarray) -> np.ndarray:
        """Return what each position in a slate adds to a score, compared with the first."""
        count = len(positions)
        rows = Rows([None] * count, np.zeros(count), positions=positions)
        design = self._design(np.zeros(count, int), *self.terms.encode(rows))
        return -design[:, 2:] @ self._residual_map[2:]

    def learn(self, rows: Rows, rewards: np.ndarray) -> None:
        """Add rewards, in order."""
        start = 0
        while start < len(rewards):
            size = min(self._block_end - self._count, len(rewards) - start)
            part = slice(start, start + size)
            start += size
            numbers, context, design = self._prepare(rows if size == len(rewards) else rows[part])
            self._add_rewards(numbers, context, design, rows.outputs[part], rewards[part])
            self._count += size
            self._weighted_count += size
            if self._count == self._block_end:
                self._end_block()

    def correct(self, row: Rows, old: float, new: float) -> None:
        """Change the reward of a row that has been learned. Its weight stays as it was."""
        numbers, context, design = self._prepare(row, learning=False)
        number = numbers.item()
        gain = self._gain(number, context[0])
        unexplained = design[0] - gain @ self._sums[number]
        change = new - old
        residual = old - row.outputs.item() + unexplained[0]
        self._system[0, 0] += change * (2 * residual + change * (1 - gain @ context[0]))
        self._system[0, 1:] += change * unexplained[1:]
        self._system[1:, 0] = self._system[0, 1:]
        self._sums[number, :, 0] += change * context[0]
        self._notes[number, _RECENT] += [change, 0.0, change**2] * len(_RECENT_SPANS)

    def forget(self, row: Rows, reward: float) -> None:
        """Subtract a row that has been learned. Under the logistic loss that is approximate."""
        numbers, context, design = self._prepare(row, learning=False)
        self._add_rewards(numbers, context, design, row.outputs, np.array([reward]), sign=-1.0)
        self._weighted_count = max(self._weighted_count - 1, 0.0)
        self._solve()

    def warm_start(self, items: ItemKeys, weights: np.ndarray, sums: np.ndarray) -> None:
        """Add what the ranker was trained on. That says nothing about the shared terms.

        Args:
            items: Each item once.
            weights: The precision that its rows add.
            sums: Their weighted residual.
        """
        numbers = self._register(items)
        self._revisit(numbers)
        before = self._eliminated(numbers)
        self._grams[numbers, 0, 0] += weights
        self._sums[numbers, 0, 0] += sums
        self._system += before - self._eliminated(numbers)
        self._system[0, 0] += sums @ (sums / weights)
        self._weighted_count += np.count_nonzero(sums)
        self._notes[numbers, _TRAINED_WEIGHT] += weights
        self._notes[numbers, _TRAINED_SUM] += sums
        self._solve()

    def drop(self, items: Sequence[Hashable]) -> None:
        """Free the items' memory. What they have taught about the shared terms stays."""
        is_kept = np.ones(len(self.index) + 1, bool)
        is_kept[self.index.find(items)] = False
        is_kept[0] = True
        known = self.index.items()
        touched = [known[number - 1] for number in self._touched]
        self.index = ItemIndex(list(compress(known, is_kept[1:])))
        self._touched = set(self.index.find(touched).tolist()) - {0}
        self._set_tables({name: table[: len(is_kept)][is_kept] for name, table in self._tables()})
        self._total_evidence = self._evidence.sum(0)

    def bytes_per_item(self) -> int:
        """Return how much memory the sums of one shown item take."""
        return sum(table[0].nbytes for _, table in self._tables())

    def state_dict(self) -> dict[str, Any]:
        rows = len(self.index) + 1
        return {
            "terms": self.terms.state_dict(),
            "priors": self.priors.state_dict(),
            "items": self.index.items(),
            "tables": {name: torch.tensor(table[:rows]) for name, table in self._tables()},
            "system": torch.tensor(self._system),
            "total_evidence": torch.tensor(self._total_evidence),
            "weighted_count": float(self._weighted_count),
            "count": self._count,
            "block_start": self._block_start,
            "block_end": self._block_end,
            "next_to_revisit": self._next_to_revisit,
            "touched": sorted(self._touched),
            "drift": self.drift,
            "noise": self.noise,
            "residual_map": torch.tensor(self._residual_map),
            "root": torch.tensor(self._root),
            "local_variances": torch.tensor(self._local_variances),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from a saved state. The effects must be new."""
        self.terms.load_state_dict(state["terms"])
        self.priors.load_state_dict(state["priors"])
        self.index = ItemIndex(state["items"])
        self._set_tables({name: table.numpy().copy() for name, table in state["tables"].items()})
        self._system = state["system"].numpy().copy()
        self._total_evidence = state["total_evidence"].numpy().copy()
        self._weighted_count = state["weighted_count"]
        self._count = state["count"]
        self._block_start = state["block_start"]
        self._block_end = state["block_end"]
        self._next_to_revisit = state["next_to_revisit"]
        self._touched = set(state["touched"])
        self.drift = state["drift"]
        self.noise = state["noise"]
        self._residual_map = state["residual_map"].numpy()
        self._root = state["root"].numpy()
        self._local_variances = state["local_variances"].numpy()

    def _explained(self, numbers: np.ndarray, context: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the part of a row (r, x) that its item's effects take on, and their variance."""
        grams = self._grams.take(numbers, 0)
        sums = self._sums.take(numbers, 0)
        kept, variances = self._as_of_now(self._notes.take(numbers, 0), grams[:, 0, 0])
        if kept is not None:
            grams *= kept[:, None, None]
            sums *= kept[:, None, None]
        gains = _solve_blocks(grams, variances, context[:, :, None])[:, :, 0]
        return (gains[:, None] @ sums)[:, 0], np.vecdot(gains, context)

    def _explained_alone(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return `_explained` for rows that are in no segment."""
        context = np.zeros((len(numbers), len(self._local_variances)))
        context[:, 0] = 1.0
        return self._explained(numbers, context)

    def _term_scales(self, numbers: np.ndarray) -> np.ndarray:
        """Return what each entry of the items' rows (r, x) is multiplied by.

        A ranker that was trained on an item already allows for its features. So they count in
        full for a new item, and hardly at all for a well-known one.
        """
        novelty = 1 / (1 + self._notes[numbers, _TRAINED_WEIGHT] * _KNOWN_PER_WEIGHT)
        return np.where(self.terms.is_plain_feature, novelty[:, None], 1.0)

    def _tables(self) -> list[tuple[str, np.ndarray]]:
        return [
            ("grams", self._grams),
            ("sums", self._sums),
            ("variances", self._variances),
            ("evidence", self._evidence),
            ("notes", self._notes),
        ]

    def _set_tables(self, tables: dict[str, np.ndarray]) -> None:
        self._grams = tables["grams"]
        self._sums = tables["sums"]
        self._variances = tables["variances"]
        self._evidence = tables["evidence"]
        self._notes = tables["notes"]

    def _design(self, numbers: np.ndarray, context: np.ndarray, features: np.ndarray) -> np.ndarray:
        """Return the rows' (0, x), given their c and f."""
        design = np.zeros((len(context), len(self._system)))
        design[:, 1:] = self.terms.shared(context, features)
        if self.terms.has_plain_features:
            design *= self._term_scales(numbers)
        return design

    def _widen(self) -> None:
        """Make room for new columns. Their priors are set at the end of the block."""
        local = (0, len(self.terms.context) - len(self._local_variances))
        shared = (0, len(self.terms.pairs) + 1 - len(self._system))
        if not shared[1]:
            return
        same = (0, 0)
        self._grams = np.pad(self._grams, (same, local, local))
        self._sums = np.pad(self._sums, (same, local, shared))
        self._variances = np.pad(self._variances, (same, local))
        self._evidence = np.pad(self._evidence, (same, same, local))
        self._total_evidence = np.pad(self._total_evidence, (same, local))
        self._local_variances = np.pad(self._local_variances, local)
        self._system = np.pad(self._system, shared)
        self._residual_map = np.pad(self._residual_map, shared)
        self._root = np.pad(self._root, (shared, same))

    def _register(self, items: ItemKeys) -> np.ndarray:
        """Return the items' numbers, and give each new item a row of the tables."""
        numbers = self.index.find(items)
        if np.count_nonzero(numbers) == len(numbers):
            return numbers
        first_new = len(self.index) + 1
        numbers = self.index.add(items.tolist() if isinstance(items, np.ndarray) else items)
        rows = len(self.index) + 1
        self._set_tables({name: with_room(table, rows) for name, table in self._tables()})
        self._variances[first_new:rows] = self._local_variances
        self._notes[first_new:rows] = self._notes[0]
        return numbers

    def _prepare(self, rows: Rows, learning: bool = True) -> tuple[np.ndarray, ...]:
        """Return the rows' item numbers, c and (0, x), with those items' sums up to date."""
        numbers = self._register(rows.items)
        context, features = self.terms.encode(rows, learning)
        if learning:
            self.terms.context.note_reach(context)
            self.terms.features.note_reach(features)
            self._widen()
        design = self._design(numbers, context, features)
        fresh = set(numbers.tolist()) - self._touched
        self._touched |= fresh
        stale = [at for at in fresh if self._notes.item(at, _REWARDS_THEN) < self._block_start]
        if stale:
            self._revisit(np.array(stale))
        return numbers, context, design

    def _gain(self, number: int, context: np.ndarray) -> np.ndarray:
        """Return the covariance of an item's u with u . c."""
        return _solve_blocks(self._grams[number], self._variances[number], context[:, None])[:, 0]

    def _add_rewards(
        self,
        numbers: np.ndarray,
        contexts: np.ndarray,
        design: np.ndarray,
        outputs: np.ndarray,
        rewards: np.ndarray,
        sign: float = 1.0,
    ) -> None:
        """Fill in r in the rows (0, x), and add each to its item's sums and to the system."""
        columns = (numbers.tolist(), outputs.tolist(), rewards.tolist())
        remainders = np.empty_like(design)
        for index, (number, output, reward) in enumerate(zip(*columns, strict=True)):
            context = contexts[index]
            row = design[index]
            sums = self._sums[number]
            gain = self._gain(number, context)
            variance = float(gain.dot(context))
            unexplained = row - gain.dot(sums)
            correction = -float(unexplained.dot(self._residual_map))
            if self.logistic:
                limit = max(_LARGEST_LOGIT, abs(output))
                correction = min(max(correction, -limit - output), limit - output)
            error, weight = self._linearise(output + correction, reward)
            residual = correction + error / weight
            row[0] = residual
            unexplained[0] = unexplained.item(0) + residual
            if sign > 0:
                self._note_error(number, error, weight * (1 + weight * variance))
            else:  # Drift may have taken some of the row's weight already.
                weight = -min(weight, self._grams.item(number, 0, 0), 0.999 / variance)

            weighted = (weight * context)[:, None]
            self._grams[number] += weighted * context
            sums += weighted * row
            remainders[index] = unexplained * math.sqrt(abs(weight) / (1 + weight * variance))
        self._system += (sign * remainders.T).dot(remainders)

    def _linearise(self, score: float, reward: float) -> tuple[float, float]:
        """Return the error of the reward that a score predicts, and the weight of its row."""
        if not self.logistic:
            return reward - score, 1.0
        probability = (1 + math.tanh(score / 2)) / 2
        error = reward - probability
        curvature = probability * (1 - probability)
        return error, max(curvature, abs(error) / _LONGEST_LOGIT_STEP, _SMALLEST_WEIGHT)

    def _note_error(self, number: int, error: float, variance: float) -> None:
        recent = self._notes[number, _RECENT].tolist()
        for start, span in zip((0, 3), _RECENT_SPANS, strict=True):
            kept = 1 - 1 / span
            recent[start] = kept * recent[start] + error
            recent[start + 1] = kept**2 * recent[start + 1] + variance
            recent[start + 2] = kept**2 * recent[start + 2] + error**2
        self._notes[number, _RECENT] = recent

    def _end_block(self) -> None:
        """Estimate the priors again, let the effects drift, and start the next block."""
        rewards = self._count - self._block_start
        self.priors.estimate_shared(self.terms, *self._solve(), self.noise)
        self.priors.estimate_local(self.terms, self._total_evidence)
        self._local_variances = self.priors.local(self.terms)
        self.terms.context.update_limits()
        self.terms.features.update_limits()

        touched = np.array(sorted(self._touched), int)
        self._follow_changes(touched)
        self._system *= self.discount**rewards
        self._weighted_count *= self.discount**rewards
        self._block_start = self._count
        self._block_end += min(self._count // 32 + 1, _LONGEST_BLOCK)
        self._notes[0, _REWARDS_THEN] = self._count
        self._notes[0, _DRIFT_THEN] = self.drift

        # Revisiting a part of the other items keeps the cost bounded in a large catalogue.
        count = min(_VALUES_AT_ONCE // self._sums[0].size + 1, len(self.index))
        others = 1 + (self._next_to_revisit + np.arange(count)) % max(len(self.index), 1)
        self._next_to_revisit += count
        self._revisit(np.union1d(touched, others))
        self._touched = set()
        self._solve()

    def _follow_changes(self, numbers: np.ndarray) -> None:
        """Where an item's recent errors lean one way beyond chance, let its effect move."""
        recent = self._notes[numbers, _RECENT].reshape(-1, len(_RECENT_SPANS), 3)
        errors, variances, squares = recent.transpose(2, 0, 1)
        # The errors' own squares guard against heavy tails, and against a lone, rare click.
        is_surprise = errors**2 > _SURPRISES**2 * np.maximum(variances * self.noise, squares)
        if not is_surprise.any():
            return
        # Under steady traffic, the errors' summed weight is twice their summed variance.
        steps = np.where(is_surprise, errors / (2 * variances + _SMALLEST_WEIGHT), 0.0)
        jumps = (np.square(steps).max(1) / self.noise).clip(max=_LARGEST_DRIFT)
        shared = _SHARED_DRIFT * float(jumps.max())
        self.drift += shared
        self._notes[numbers, _DRIFT_THEN] -= (jumps - shared).clip(0)
        self._notes[numbers[jumps > 0], _RECENT] = 0.0

    def _as_of_now(
        self, notes: np.ndarray, weights: np.ndarray
    ) -> tuple[np.ndarray | None, np.ndarray]:
        """Return the share of each item's sums that drift and discount leave, and its priors.

        The shares are None if all the sums are whole. Drift scales an effect's prior precision
        along with its sums. So the mean stays where it is, and the variance grows as in a random
        walk.
        """
        variances = self._local_variances[None].repeat(len(notes), 0)
        own_variances = variances[:, 0]
        own_variances /= notes[:, _PRIOR_SHARE]
        drift = self.drift - notes[:, _DRIFT_THEN]
        if self.discount == 1 and not np.count_nonzero(drift):
            return None, variances
        discounted = self._discounted(notes)
        precisions = discounted * weights + 1 / own_variances
        kept = 1 / (1 + np.minimum(drift, _LARGEST_DRIFT) * precisions)
        own_variances /= kept
        return kept * discounted, variances

    def _discounted(self, notes: np.ndarray) -> np.ndarray:
        """Return the share of each item's sums that the discount alone leaves."""
        return (self.discount ** (self._block_start - notes[:, _REWARDS_THEN])).clip(1e-9)

    def _revisit(self, numbers: np.ndarray) -> None:
        """Bring the items' sums up to date, and eliminate them again under the current priors."""
        notes = self._notes[numbers]
        discounted = self._discounted(notes)
        kept, variances = self._as_of_now(notes, self._grams[numbers, 0, 0])
        kept = discounted if kept is None else kept
        self._grams[numbers] *= kept[:, None, None]
        self._sums[numbers] *= kept[:, None, None]
        # The system has been discounted as a whole, and drift leaves it as it is.
        self._variances[numbers] /= discounted[:, None]
        self._variances[numbers, 0] *= discounted / kept
        before = self._eliminated(numbers)
        self._variances[numbers] = variances
        self._system += before - self._eliminated(numbers)

        notes[:, _REWARDS_THEN] = self._block_start
        notes[:, _DRIFT_THEN] = self.drift
        notes[:, _PRIOR_SHARE] = (self._local_variances[0] / variances[:, 0]).clip(1e-3)
        notes[:, _TRAINED_WEIGHT : _TRAINED_SUM + 1] *= kept[:, None]
        self._notes[numbers] = notes
        evidence = self._measure_evidence(numbers)
        self._total_evidence += (evidence - self._evidence[numbers]).sum(0)
        self._evidence[numbers] = evidence

    def _eliminated(self, numbers: np.ndarray) -> np.ndarray:
        """Return what eliminating those items' effects subtracts from the system."""
        sums = self._sums[numbers]
        solved = _solve_blocks(self._grams[numbers], self._variances[numbers], sums)
        width = len(self._system)
        return sums.reshape(-1, width).T @ solved.reshape(-1, width)

    def _measure_evidence(self, numbers: np.ndarray) -> np.ndarray:
        """Return how far rewards have moved each effect, squared, and how well they determine it.

        A ranker fits what it was trained on, so those rows would hide how much new items differ.
        They count as part of the prior.
        """
        variances = self._variances[numbers]
        identity = np.eye(variances.shape[1])
        covariances = _solve_blocks(self._grams[numbers], variances, identity)
        moved = (covariances @ (self._sums[numbers] @ self._residual_map)[:, :, None])[:, :, 0]
        notes = self._notes[numbers]
        before = variances.copy()
        before[:, 0] /= 1 + variances[:, 0] * notes[:, _TRAINED_WEIGHT]
        moved[:, 0] -= before[:, 0] * notes[:, _TRAINED_SUM]
        determined = (before - covariances.diagonal(0, 1, 2)) / (variances + 1e-300)
        return np.stack([moved**2 / self.noise, determined.clip(0)], 1)

    def _solve(self) -> tuple[np.ndarray, np.ndarray]:
        """Solve for theta and the noise. Return theta, and the share of each term's prior left."""
        variances, is_explored = self.priors.shared(self.terms)
        # With the explored terms first, the factor's leading block is theirs, given the others.
        order = 1 + np.argsort(~is_explored, kind="stable")
        prior_std = np.sqrt(variances[order - 1])
        # In units of each term's prior deviation, the precision is the identity plus this.
        scaled = self._system[order[:, None], order] * prior_std * prior_std[:, None]
        inverse_root = _inverse_root(scaled)
        root = np.zeros((len(self._system), len(order)))
        root[order] = (inverse_root * prior_std).T

        whitened = self._system[0] @ root
        self._residual_map = -root @ whitened
        self._residual_map[0] = 1.0
        self._root = root[:, : np.count_nonzero(is_explored)].copy()

        unexplained = float(self._system[0, 0] - whitened @ whitened)
        if not self.logistic and self._weighted_count > 1 and unexplained > 0:
            least = self.noise if self.priors.dwarf_noise() else 0.0
            self.noise = max(unexplained / self._weighted_count, least)
        shares = np.empty(len(order))
        shares[order - 1] = np.square(inverse_root).sum(0)
        return -self._residual_map[1:], shares


def _combine(unexplained: Any, item_variance: Any, residual_map: Any, root: Any) -> Estimate:
    """Finish an estimate, in NumPy or in torch, from what the items leave of the rows (0, x)."""
    correction = -(unexplained @ residual_map)
    if not root.shape[1]:
        return Estimate(correction, item_variance, None)
    whitened = unexplained @ root
    return Estimate(correction, item_variance, (whitened * whitened).sum(1))


def _solve_blocks(grams: np.ndarray, variances: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return (gram + 1 / variances)^-1 right, for one item or several. A variance may be 0."""
    prior = variances[..., None]
    if variances.shape[-1] == 1:
        return right * (prior / (1 + prior * grams))
    return np.linalg.solve(np.eye(variances.shape[-1]) + prior * grams, prior * right)


def _inverse_root(added: np.ndarray) -> np.ndarray:
    """Return a lower triangular Q with Q'Q = (I + added)^-1.

    If rounding has made that matrix indefinite, I is scaled up until it is not.
    """
    matrix = torch.from_numpy(added.copy())
    identity = torch.eye(len(added), dtype=torch.float64)
    lower, failed = torch.linalg.cholesky_ex(matrix + identity)
    if failed:
        eigenvalues = torch.linalg.eigvalsh(matrix)
        ridge = 1 + 2 * eigenvalues[0].abs() + 1e-12 * eigenvalues[-1].abs()
        lower = torch.linalg.cholesky(matrix + identity * ridge)
    return torch.linalg.solve_triangular(lower, identity, upper=False).numpy()
