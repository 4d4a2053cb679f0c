"""From requests to decisions: one pass through the model, a draw for each, and a record of what was chosen."""

import math
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from lightning_bandits.errors import BanditError
from lightning_bandits.serving.base import BaseLearner
from lightning_bandits.serving.decision import Decision
from lightning_bandits.serving.ledger import Ledger
from lightning_bandits.serving.pending import Offer, Waiting
from lightning_bandits.serving.requests import Request, as_array, join_inputs, named
from lightning_bandits.serving.rows import pack
from lightning_bandits.serving.sampling import Gaussians


def decide(
    ledger: Ledger, random: np.random.Generator, requests: list[Request], explore: bool, places: int | None = None
) -> list[Decision]:
    """A decision for each request or, with `places`, for each place of its slate."""
    options = ledger.learner.options
    if (count := len(requests) * (places or 1)) > options.max_pending:
        raise BanditError(f"{count} decisions at once are more than max_pending, {options.max_pending}.")
    if own := [id for request in requests for id in request.ids or ()]:
        ledger.refuse_taken(own)
    ledger.keep_up()
    scores = gaussians(ledger.learner, requests, explore)
    ledger.learner.accept(requests[0].inputs)
    made = [pair for both in zip(requests, scores, strict=True) for pair in _draw(ledger, random, *both, places)]
    if ledger.add([waiting for _, waiting in made]):
        for decision, _ in made:
            decision.stored = True
    return [decision for decision, _ in made]


def gaussians(learner: BaseLearner, requests: list[Request], explore: bool = True) -> list[Gaussians]:
    """Requests whose rows have one shape share a pass through the model."""
    groups: dict[object, list[int]] = {}
    for number, request in enumerate(requests):
        shapes = len(requests) > 1 and frozenset((name, v.shape[1:]) for name, v in named(request.inputs).items())
        groups.setdefault((shapes, request.items is None), []).append(number)
    found = {}
    for numbers in groups.values():
        inputs, items, start = requests[numbers[0]].inputs, requests[numbers[0]].items, 0
        if len(numbers) > 1:
            inputs = join_inputs([requests[number].inputs for number in numbers])
            items = items and [item for number in numbers for item in requests[number].items or ()]
        mean, std = learner.posterior(inputs, items)
        for number in numbers:
            part = slice(start, start := start + requests[number].count)
            found[number] = Gaussians(mean[part], std[part] if explore else 0 * std[part]).among(requests[number].mask)
    return [found[number] for number in range(len(requests))]


def _draw(
    ledger: Ledger, random: np.random.Generator, request: Request, scores: Gaussians, places: int | None
) -> Iterator[tuple[Decision, Waiting]]:
    options, count, mask = ledger.learner.options, places or 1, request.mask
    slate, chances = list[int](), list[tuple[float | None, float]]()
    for stage, size in scores.stages(count, options.max_gap):
        drawn = stage.draw(random, size)[0].tolist()
        slate += drawn
        chances += stage.propensities(drawn) if options.propensities else [(None, 0.0)] * size
    names, ids = _names(ledger.learner, request), request.ids or ledger.ids.take(count)
    offered: Offer = request.count if names is None else names
    if mask is not None:
        offered = (np.arange(request.count) if names is None else np.asarray(names))[mask]
        offered = offered.tolist() if isinstance(names, list) else offered
    inputs = _on_offer(request) if options.log_inputs else None
    bests = [scores.mean.item(scores.mean.argmax())] if count == 1 else np.sort(scores.mean)[::-1].tolist()
    expected, now, in_slate = _sigmoid if options.loss == "logistic" else float, time.time(), count > 1
    for place, (action, row) in enumerate(zip(slate, pack(request.inputs, slate), strict=True)):
        (chance, error), item = chances[place], str(action if names is None else names[action])
        mean, best = scores.mean.item(action), bests[place]
        yield (
            Decision(ids[place], action, item, chance, mean, scores.std.item(action), error, mean == best),
            Waiting(
                *(ids[place], now, offered, item, chance, request.context, place + 1 if in_slate else None, row),
                slate=ids[0] if in_slate else None,
                greedy=mean == best,
                cost=expected(best) - expected(mean),
                inputs=inputs,
            ),
        )


def _names(learner: BaseLearner, request: Request) -> list[str] | np.ndarray | None:
    """What the candidates are called: the caller's names, or else their ids if no two share one."""
    if request.items is not None or (ids := learner.item_ids(request.inputs)) is None:
        return request.items
    ranked = np.sort(ids)
    return None if np.count_nonzero(ranked[1:] == ranked[:-1]) else ids.copy()


def _on_offer(request: Request) -> np.ndarray | dict[str, np.ndarray]:
    rows = np.arange(request.count) if request.mask is None else request.mask
    arrays: Any = {name: as_array(values)[rows] for name, values in named(request.inputs).items()}
    return arrays.get(None, arrays)


def _sigmoid(logit: float) -> float:
    return (1 + math.tanh(logit / 2)) / 2
