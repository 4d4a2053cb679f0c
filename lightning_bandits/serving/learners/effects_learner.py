"""Learning effects on top of a ranker that is left alone, and how far to explore each item."""

import math
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, TypedDict

import numpy as np
import torch
from torch import Tensor

from lightning_bandits.core.types import Inputs, Team
from lightning_bandits.core.wrapped.extractor import count_rows
from lightning_bandits.errors import BanditError
from lightning_bandits.serving.effects import items as counts
from lightning_bandits.serving.effects.items import ItemCounts
from lightning_bandits.serving.effects.model import Effects, Estimate
from lightning_bandits.serving.effects.terms import AGE, HEAD, OUTPUT, Rows, compress
from lightning_bandits.serving.export import PosteriorFunction
from lightning_bandits.serving.learners.base import BaseLearner, Scores
from lightning_bandits.serving.observations import BATCH_ROWS, Observation
from lightning_bandits.serving.options import Options
from lightning_bandits.serving.rankers.base import Ranker
from lightning_bandits.serving.rankers.model import ModelRanker
from lightning_bandits.serving.requests import Request, by_name

# These were chosen on other seeds than the benchmarks report.
_EXPLORATION = 0.15
_WORTH_LEARNING = 4.0
"""An item is hardly explored unless its offers could shrink its variance by about this factor."""
_HORIZON = 5000  # Items are expected to stay on offer for this many more rewards.
_FIRST_OFFERS = 5  # A new item is taken to have had this many offers,
_FIRST_AGE = 200  # in this many rewards.

# A candidate this close to the best is cheap to show. The two gaps agree at a click rate of 7%.
_SMALL_LOGIT_GAP = 0.5
_SMALL_REWARD_GAP = 0.125  # In standard deviations of the rewards' noise.

# One absurd input would outweigh every other row in the sums, so rows beyond these are skipped.
_LARGEST_SCORE_RATIO = 1e3  # to the largest reward so far, or to 1
_LARGEST_FEATURE_NORM = 1e5

_CARRIED_DOUBT = 0.02
"""The least variance between an item's plain mean reward and its score in a given request."""
_MOST_ITEMS = 2_000_000
_MOST_BYTES = 2**30


class ItemStats(TypedDict):
    """What `PlugTS.item_stats` gives for one item. Decisions that do not count yet are left out.

    Attributes:
        offers: How many requests it was a candidate in.
        showings: How often it was chosen.
        reward: Its mean reward, or None if it was never chosen.
        effect: What its own effect adds to its score, apart from segments and shared features.
        deviation: That effect's posterior standard deviation.
    """

    offers: int
    showings: int
    reward: float | None
    effect: float
    deviation: float


class EffectsLearner(BaseLearner):
    """Adds `Effects` to the ranker's scores.

    Some rewards cannot be set against this ranker's score: they have left the history, or lack one
    of its inputs, or were scored by another version. Those count through their item's mean reward.
    """

    def __init__(self, ranker: Ranker, options: Options) -> None:
        super().__init__(ranker, options)
        self._logistic = options.loss == "logistic"
        self._removed_times: dict[str | None, int] = {}
        """When each row came that has been taken out of the history, until it is subtracted."""
        self._start_afresh()

    def items(self) -> list[Any]:
        return self.effects.index.items()

    def item_stats(self) -> dict[Any, ItemStats]:
        items = self.counts.index.items()
        rows = self.counts.of(items)
        effects, variances = self.effects.item_effects(items)
        deviations = np.sqrt(variances * self.effects.noise)
        stats = {}
        columns = (items, rows.tolist(), effects.tolist(), deviations.tolist())
        for item, row, effect, deviation in zip(*columns, strict=True):
            showings = round(row[counts.SHOWINGS])
            stats[item] = ItemStats(
                offers=round(row[counts.OFFERS]),
                showings=showings,
                reward=row[counts.REWARD_SUM] / showings if showings else None,
                effect=effect,
                deviation=deviation,
            )
        return stats

    def position_effects(self, positions: np.ndarray) -> np.ndarray:
        return self.effects.position_effects(positions)

    def posterior_function(self, example: Inputs) -> PosteriorFunction:
        """Without `item_key` it takes one more input, `item_number`: an index of `items`, or -1."""
        ranker = self.ranker
        assert isinstance(ranker, ModelRanker)
        if self.options.segments:
            raise BanditError("An agent with segments cannot be exported. Serve it from Python.")
        has_item_key = self.options.item_key is not None
        items = self.counts.index.items() if has_item_key else self.items()
        known_ids = torch.tensor(items if has_item_key else range(len(items)), dtype=torch.long)
        sorted_ids, order = known_ids.sort()
        item_counts = torch.from_numpy(self.counts.of([None, *items]))
        estimate_of = self.effects.traceable([None, *items])
        extractor = ranker.extractor(example)
        varying = {name for name, _ in self.varying_axes(example)}
        shared = [name for name in ranker.shared_inputs(example) if name not in varying]

        def mean_and_std(inputs: Inputs, ids: Tensor) -> tuple[Tensor, Tensor]:
            features, scores = extractor.run(inputs)
            numbers = _look_up(sorted_ids, order + 1, ids.cpu())
            rows = item_counts[numbers]
            outputs = scores.cpu().double()
            vectors = {OUTPUT: outputs, AGE: _ages(rows, self.history.total)}
            if self.options.learn_head:
                vectors[HEAD] = features.cpu().double()
            for name in shared:
                # ONNX Runtime has asinh only in single precision.
                values = compress(by_name(inputs)[name].cpu().float(), torch).double()
                vectors[name or ""] = values if values.dim() == 2 else values[:, None]
            estimate = estimate_of(numbers, vectors)
            mean, variance = self._mean_and_variance(
                outputs[:, 0], estimate, rows, vectors[AGE], torch
            )
            dtype = torch.promote_types(scores.dtype, torch.float32)
            return mean.to(dtype), variance.sqrt().to(dtype)

        def by_item_key(inputs: Inputs) -> tuple[Tensor, Tensor]:
            return mean_and_std(inputs, ranker.read_ids(inputs))

        def by_item_number(given: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
            others = {name: values for name, values in given.items() if name != "item_number"}
            inputs = others if isinstance(example, dict) else others["features"]
            return mean_and_std(inputs, given["item_number"])

        if has_item_key:
            return PosteriorFunction(by_item_key, example)
        named = example if isinstance(example, dict) else {"features": example}
        item_numbers = torch.zeros(count_rows(example), dtype=torch.long)
        return PosteriorFunction(by_item_number, named | {"item_number": item_numbers})

    def _scores(self, requests: list[Request]) -> Scores:
        rows = self.ranker.rows(requests)
        item_counts = self.counts.of(rows.items)
        ages = _ages(item_counts, self.history.total)
        rows.vectors[AGE] = ages
        estimate = self.effects.estimate(rows)
        mean, variance = self._mean_and_variance(rows.outputs, estimate, item_counts, ages, np)
        own_variance = self.ranker.own_variance(requests)
        if own_variance is not None and self.options.nu is None:
            # A policy's own doubt about an item fades as the item's rewards come in.
            variance += own_variance * (estimate.item_variance / self.effects.item_prior).clip(0, 1)
        ranking = self.ranker.ranking(requests, rows) if self.options.holdout else None
        if self._logistic:
            small_gap = _SMALL_LOGIT_GAP
        else:
            small_gap = _SMALL_REWARD_GAP * math.sqrt(self.effects.noise)
        return Scores(mean, np.sqrt(variance), ranking, small_gap)

    def _mean_and_variance(
        self, outputs: Any, estimate: Estimate, item_counts: Any, ages: Any, xp: Any
    ) -> tuple[Any, Any]:
        """Return what scores are drawn with. `xp` is NumPy, or torch for an export.

        Knowing an item is worth more the more often it will be offered again, and the best guess
        of that is how often it has been. So its variance is scaled by the logarithm of what all
        those offers could have taught.
        """
        mean = outputs + estimate.correction
        own = estimate.item_variance
        shared = estimate.shared_variance
        if self._has_carried:
            mean, own = self._with_carried(mean, own, item_counts, xp)
        if self.options.nu is not None:
            variance = own if shared is None else own + shared
            return mean, self.options.nu * self.effects.noise * variance
        information = _curvature(mean, xp) if self._logistic else 1.0
        growth = 1 + _HORIZON / (ages[:, 0] + _FIRST_AGE)
        offers = (item_counts[:, counts.OFFERS] + _FIRST_OFFERS) * growth
        variance = own * _worth(offers * information * own, xp)
        if shared is not None:
            variance += shared * _worth((self.history.total + _HORIZON) * information * shared, xp)
        return mean, _EXPLORATION * self.effects.noise * variance

    def _with_carried(self, mean: Any, variance: Any, item_counts: Any, xp: Any) -> tuple[Any, Any]:
        """Update each score with its item's plain mean reward, as one more noisy measurement."""
        count = item_counts[:, counts.CARRIED_COUNT]
        expected = (1 + xp.tanh(mean / 2)) / 2 if self._logistic else mean
        measured = (item_counts[:, counts.CARRIED_SUM] + expected) / (count + 1)
        weight = count
        if self._logistic:
            measured = measured.clip(1e-9, 1 - 1e-9)
            weight = count * measured * (1 - measured)
            measured = xp.log(measured / (1 - measured))
        doubt = _CARRIED_DOUBT + self.effects.drift + self._output_spread() / self.effects.noise
        weight = weight / (1 + doubt * weight)
        gain = variance * weight / (1 + variance * weight)
        return mean + gain * (measured - mean), variance * (1 - gain)

    def _output_spread(self) -> float:
        """Return the variance of the ranker's output for one item, from request to request."""
        return self._output_changes / max(2 * self._output_pairs, 1)

    def _start_afresh(self) -> None:
        self.effects = Effects(self._logistic, self.options.discount)
        self.counts = ItemCounts()
        self._has_carried = False
        self._largest_reward = 1.0
        self._output_changes = 0.0
        self._output_pairs = 0

    def _group_size(self) -> int:
        return min(BATCH_ROWS, self._sweep_period() - self.history.total % self._sweep_period())

    def _learn(self, group: list[Observation]) -> None:
        runs = list(self._runs(group))  # The model may fail, so it runs before anything changes.
        for observations, rows in runs:
            items = [self.ranker.item_of(observations[0])] if rows is None else rows.items
            offers = [
                items[index : index + 1] if observation.offer is None else observation.offer
                for index, observation in enumerate(observations)
            ]
            self.counts.add_offers(offers, self.history.total)
            self._learn_run(observations, rows, self.history.total)
            self.history.extend(observations)
        if self.history.total % self._sweep_period() == 0:
            self._drop_idle_items()

    def _runs(self, observations: Sequence[Observation]) -> Iterator[tuple[list[Observation], Any]]:
        """Yield the observations in order: runs with their rows, or one with None for its row."""
        runs: dict[int, Rows] = {}
        for indices, rows in self.ranker.stored_rows(observations):
            if indices[-1] - indices[0] == len(indices) - 1:
                runs[indices[0]] = rows
            else:
                runs |= {index: rows[at : at + 1] for at, index in enumerate(indices)}
        start = 0
        while start < len(observations):
            size = len(runs[start].outputs) if start in runs else 1
            yield list(observations[start : start + size]), runs.get(start)
            start += size

    def _learn_run(self, observations: list[Observation], rows: Rows | None, time: int) -> None:
        """Count the showings and learn from them. The first came after that many rewards."""
        rewards = self.limited(observations)
        items = [self.ranker.item_of(observations[0])] if rows is None else rows.items
        numbers = self.counts.register(items, time, is_offer=False)
        table = self.counts.table
        for number, observation in zip(numbers.tolist(), observations, strict=True):
            table[number, counts.SHOWINGS] += 1
            table[number, counts.REWARD_SUM] += observation.reward
        if rows is None:
            self._carry(numbers, 1, rewards)
            return

        first_offers = [table.item(number, counts.FIRST_OFFER) for number in numbers.tolist()]
        ages = [[time + later - first] for later, first in enumerate(first_offers)]
        rows.vectors[AGE] = np.array(ages)
        is_sane = self._screen(rows, rewards)
        if all(is_sane):
            self._learn_rows(numbers, rows, rewards)
        else:
            for part in _true_runs(is_sane):
                self._learn_rows(numbers[part], rows[part], rewards[part])

    def _learn_rows(self, numbers: np.ndarray, rows: Rows, rewards: np.ndarray) -> None:
        self.effects.learn(rows, rewards)
        self._note_outputs(numbers, rows.outputs)

    def _screen(self, rows: Rows, rewards: np.ndarray) -> list[bool]:
        """Return which rows to learn from, and keep track of the largest reward."""
        is_sane = []
        for output, reward in zip(rows.outputs.tolist(), rewards.tolist(), strict=True):
            self._largest_reward = max(self._largest_reward, abs(reward))
            is_sane.append(abs(output) <= _LARGEST_SCORE_RATIO * self._largest_reward)
        if HEAD in rows.vectors:
            norms = np.linalg.norm(rows.vectors[HEAD].astype(np.float64), axis=1)
            return ((norms <= _LARGEST_FEATURE_NORM) & is_sane).tolist()
        return is_sane

    def _note_outputs(self, numbers: np.ndarray, outputs: np.ndarray) -> None:
        table = self.counts.table
        for number, output in zip(numbers.tolist(), outputs.tolist(), strict=True):
            last = table.item(number, counts.LAST_OUTPUT)
            if not math.isnan(last):
                self._output_changes += (output - last) ** 2
                self._output_pairs += 1
            table[number, counts.LAST_OUTPUT] = output

    def _carry(self, numbers: np.ndarray, showings: Any, rewards: Any) -> None:
        self.counts.table[numbers, counts.CARRIED_COUNT] += showings
        self.counts.table[numbers, counts.CARRIED_SUM] += rewards
        self._has_carried = self._has_carried or bool(np.any(showings))

    def _sweep_period(self) -> int:
        return max(self.options.max_history // 8, 1)

    def _drop_idle_items(self) -> None:
        since = self.history.total - self.options.max_history
        idle = self.counts.drop_idle(since, _MOST_ITEMS)
        shown = self.effects.index.items()
        excess = len(shown) - _MOST_BYTES // self.effects.bytes_per_item()
        if excess > 0:
            last_offers = self.counts.of(shown)[:, counts.LAST_OFFER]
            idle += [shown[at] for at in np.argsort(last_offers, kind="stable")[:excess]]
        if idle:
            self.effects.drop(idle)

    def _warm_start(self, observations: list[Observation], team: Team) -> None:
        if team.size > 1:
            shares: list[Any] = [None] * team.size
            torch.distributed.all_gather_object(shares, observations)
            observations = list(chain.from_iterable(shares))
        items: list[Any] = []
        outputs = np.empty(0)
        order: list[int] = []
        for indices, rows in self.ranker.stored_rows(observations):
            items += rows.items.tolist() if isinstance(rows.items, np.ndarray) else rows.items
            outputs = np.append(outputs, rows.outputs)
            order += indices
        if not order:
            return

        # The ranker has fitted these rows, so they are linearised at its own scores.
        expected = (1 + np.tanh(outputs / 2)) / 2 if self._logistic else outputs
        rewards = expected
        if observations[0].reward is not None:
            rewards = self.limited([observations[index] for index in order])
        is_sane = np.array(self._screen(Rows(items, outputs), rewards))
        weights = _curvature(outputs, np).clip(1e-6) if self._logistic else 1.0
        errors = (rewards - expected) * is_sane
        numbers = self.counts.register(items, self.history.total)
        numbers, first_rows, places = np.unique(numbers, return_index=True, return_inverse=True)
        weight_sums = np.bincount(places, weights * is_sane + 1e-12)
        error_sums: np.ndarray = np.bincount(places, errors)

        # By James and Stein's rule. Errors that chance explains would only add noise.
        by_chance = len(numbers) * (1.0 if self._logistic else np.mean(errors**2))
        misfit = float(error_sums @ (error_sums / weight_sums)) + 1e-300
        error_sums = error_sums * max(1 - float(by_chance) / misfit, 0.0)
        self.counts.table[numbers, counts.TRAINED] += np.stack([weight_sums, error_sums], 1)
        self.effects.warm_start([items[row] for row in first_rows], weight_sums, error_sums)

    def _change_reward(self, observation: Observation, old: float, new: float, raw: float) -> None:
        row, number = self._row_as_learned(observation)
        self.counts.table[number, counts.REWARD_SUM] += (observation.reward or 0.0) - raw
        self._largest_reward = max(self._largest_reward, abs(new))
        if row is None:
            self._carry(number, 0, new - old)
        elif all(self._screen(row, np.array([new]))):
            self.effects.correct(row, old, new)

    def _row_as_learned(self, observation: Observation) -> tuple[Rows | None, np.ndarray]:
        """Return an earlier observation's row, if it can be scored, and its item's number."""
        ((_, row),) = self._runs([observation])
        items = [self.ranker.item_of(observation)] if row is None else row.items
        number = self.counts.register(items, self.history.total, is_offer=False)
        oldest = self.history.total - len(self.history)
        index = self.history.index_of(observation.id)
        time: Any = self._removed_times.pop(observation.id, None)
        if index is not None:
            time = oldest + index
        elif time is None:  # It came between the item's first offer and the history's oldest row.
            time = (self.counts.table[number, counts.FIRST_OFFER] + oldest) / 2
        if row is not None:
            row.vectors[AGE] = _ages(self.counts.table[number], time).clip(0)
        return row, number

    def _remove(self, index: int) -> None:
        """Time is counted in rewards, so the later items have now come one reward sooner."""
        time = self.history.total - len(self.history) + index
        self._removed_times[self.history[index].id] = time
        first_offers = self.counts.table[:, counts.FIRST_OFFER]
        first_offers -= first_offers > time
        super()._remove(index)

    def _forget(self, removed: list[Observation], rewards: np.ndarray, from_scratch: bool) -> None:
        for observation, reward in zip(removed, rewards.tolist(), strict=True):
            self._subtract(observation, reward, from_effects=not from_scratch)
        if from_scratch:
            self._learn_again(self.counts, trained=np.ones(2))

    def _forget_old(self, observation: Observation, reward: float) -> None:
        (item,) = self.counts.of([self.ranker.item_of(observation)])
        if item[counts.SHOWINGS]:  # Otherwise the item has left memory, with all its rewards.
            # A rebuild carries the rewards that have left the history.
            is_carried = item[counts.CARRIED_COUNT] > 0
            self._subtract(observation, reward, from_effects=True, is_carried=is_carried)

    def _subtract(
        self, observation: Observation, reward: float, from_effects: bool, is_carried: bool = False
    ) -> None:
        """Take a showing out of its item's counts, and out of wherever its reward was learned."""
        row, number = self._row_as_learned(observation)
        self.counts.table[number, counts.SHOWINGS] -= 1
        self.counts.table[number, counts.REWARD_SUM] -= observation.reward
        if row is None or is_carried:
            self._carry(number, -1, -reward)
        elif from_effects and all(self._screen(row, np.array([reward]))):
            self.effects.forget(row, reward)

    def _rebuild(self, retrained: bool) -> None:
        # A retrained ranker has fitted the warm start's rows anew, so only their weight is kept.
        trained = np.array([1.0, 0.0]) if retrained else np.zeros(2)
        self._learn_again(self.counts, trained, carry=retrained)

    def _take_over(self, other: dict[str, Any]) -> None:
        self.counts.load_state_dict(other["counts"])
        self._rebuild(retrained=True)

    def _catch_up(self, missed: list[Observation], other: dict[str, Any]) -> None:
        latest = ItemCounts()
        latest.load_state_dict(other["counts"])
        self._replay(list(self._runs(missed)), self.counts.take_offers(latest), latest, carry=True)

    def _learn_again(self, previous: ItemCounts, trained: np.ndarray, carry: bool = True) -> None:
        """Start from the history, with those shares of the warm start's weight and residual."""
        runs = list(self._runs(list(self.history)))  # The model may fail, so it runs first.
        self._start_afresh()
        numbers = self.counts.take_offers(previous)
        sums = previous.rows()[:, counts.TRAINED] * trained
        self.counts.table[numbers, counts.TRAINED] = sums
        is_trained = sums[:, 0] > 0
        if is_trained.any():
            items = [
                item for item, kept in zip(previous.index.items(), is_trained, strict=True) if kept
            ]
            self.effects.warm_start(items, *sums[is_trained].T)
        self._replay(runs, numbers, previous, carry)

    def _replay(
        self, runs: list[Any], numbers: np.ndarray, latest: ItemCounts, carry: bool
    ) -> None:
        """Learn the history's newest rows. Then carry what else the latest counts know."""
        time = self.history.total - sum(len(observations) for observations, _ in runs)
        for observations, rows in runs:
            self._learn_run(observations, rows, time)
            time += len(observations)
        if carry and self.options.discount == 1:
            missing = latest.rows()[:, counts.SHOWN] - self.counts.table[numbers, counts.SHOWN]
            missing[missing[:, 0] < 0.5] = 0.0
            self.counts.table[numbers, counts.SHOWN] += missing
            self._carry(numbers, *missing.T)

    def _learned_state(self) -> dict[str, Any]:
        return {
            "effects": self.effects.state_dict(),
            "counts": self.counts.state_dict(),
            "largest_reward": self._largest_reward,
            "output_changes": [self._output_changes, self._output_pairs],
        }

    def _load_learned_state(self, state: dict[str, Any]) -> None:
        self.effects.load_state_dict(state["effects"])
        self.counts.load_state_dict(state["counts"])
        self._has_carried = bool(self.counts.table[:, counts.CARRIED_COUNT].any())
        self._largest_reward = state["largest_reward"]
        self._output_changes, self._output_pairs = state["output_changes"]


def _ages(item_counts: Any, time: Any) -> Any:
    """Return the (K, 1) rewards since each item was first offered. One that never was has 0."""
    has_been_seen = item_counts[:, counts.IS_KNOWN]
    return ((time - item_counts[:, counts.FIRST_OFFER]) * has_been_seen)[:, None]


def _worth(shrinkage: Any, xp: Any) -> Any:
    """Return about the logarithm of how far a variance could shrink, or 0 if that is not far."""
    return xp.log1p(xp.square(shrinkage / _WORTH_LEARNING)) / 2


def _curvature(logits: Any, xp: Any) -> Any:
    """Return p (1 - p), which is the information in one reward."""
    return 0.25 - 0.25 * xp.square(xp.tanh(logits / 2))


def _true_runs(flags: list[bool]) -> Iterator[slice]:
    start = 0
    for end, flag in enumerate([*flags, False]):
        if not flag:
            if end > start:
                yield slice(start, end)
            start = end + 1


def _look_up(sorted_ids: Tensor, numbers: Tensor, ids: Tensor) -> Tensor:
    """Return the number that goes with each id, or 0 if it is not among the sorted ones.

    This is a binary search in elementary steps, because ONNX has no operator for one.
    """
    count = sorted_ids.shape[0]
    index = torch.zeros_like(ids)
    if not count:
        return index
    for bit in reversed(range(int(count).bit_length())):
        further = (index + 2**bit).clamp(max=count - 1)
        index = torch.where(sorted_ids[further] <= ids, further, index)
    return torch.where(sorted_ids[index] == ids, numbers[index], 0)
