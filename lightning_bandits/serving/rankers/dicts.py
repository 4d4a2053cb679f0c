"""Candidates as plain dicts, which an outside ranker, a trained policy or nothing has scored."""

import json
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import log
from typing import TYPE_CHECKING, Any

import numpy as np

from lightning_bandits.errors import BanditError
from lightning_bandits.serving.effects.terms import OUTPUT, UNSCORED, Rows
from lightning_bandits.serving.observations import Observation, PackedRow, positions_of
from lightning_bandits.serving.options import Options
from lightning_bandits.serving.rankers.base import Ranker
from lightning_bandits.serving.requests import (
    Candidates,
    Request,
    Values,
    check_segments,
    read_items,
    read_record,
)

if TYPE_CHECKING:
    from lightning_bandits.serving.policy import Policy

_FIRST_VERSION = "initial"
_CERTAIN = 1e-6  # A probability this near to 0 or 1 is a rule's verdict, and no prediction.
_VERDICT_STEP = 0.5  # on the logit
_LARGEST_SCORE = 1e15
_PLAIN_TYPES = {str, int, float, type(None)}
_NO_FEATURES: dict[str, Any] = {}
_OF_MODELS = ("item_key", "learn_head", "output", "head")


@dataclass(slots=True)
class Scored:
    """The inputs of a request."""

    features: list[dict[str, Any]]
    """Each candidate's dict, without its id and score."""
    scores: list[Any]
    outputs: list[float]
    """The scores as the effects use them."""
    is_scored: bool
    """Whether any score was a real prediction."""
    variances: list[float] | None = None

    def __getitem__(self, rows: slice) -> "Scored":
        variances = self.variances and self.variances[rows]
        return Scored(
            self.features[rows], self.scores[rows], self.outputs[rows], self.is_scored, variances
        )


class DictRanker(Ranker):
    """Takes a list of dicts. Each has an `id`, and may have a `score` and any features.

    Args:
        options: The agent's options.
        policy: A trained policy, which then gives the scores.
    """

    def __init__(self, options: Options, policy: "Policy | None" = None) -> None:
        for name in options.chosen(_OF_MODELS):
            raise BanditError(f"{name} goes with a torch model, and this agent has none.")
        self.version = options.model_version or _FIRST_VERSION
        self.identity = self.version if policy is None else "policy"
        self.policy = policy
        self._segments = options.segments
        self._takes_probabilities = options.loss == "logistic" and options.returns != "logit"

    def read(
        self,
        candidates: Candidates,
        items: Values | None,
        contexts: list[dict[str, Any] | None],
        allow_repeats: bool = False,
    ) -> Request:
        if items is not None:
            raise BanditError("Plain dicts are named by their ids, so they take no items.")
        features, ids, scores = _read_dicts(candidates)
        count = len(ids)
        names = read_items(ids, count, allow_repeats, "The candidates' ids")
        if self.policy is not None:
            if scores.count(None) < count:  # To a policy, a score is one more feature.
                pairs = zip(features, scores, strict=True)
                features = [record | {"score": score} for record, score in pairs]
            return Request(self._score_by_policy(features, ids, contexts), count, names, contexts)
        return Request(Scored(features, scores, *self._outputs(scores)), count, names, contexts)

    def accept(self, request: Request) -> None:
        if self._segments:
            keys = {key for record in request.inputs.features for key in record}
            check_segments(self._segments, keys, request.contexts)

    def pack(self, request: Request, indices: Sequence[int]) -> list[PackedRow]:
        scored = request.inputs
        rows = [[scored.features[at], scored.outputs[at], scored.is_scored] for at in indices]
        return [((), json.dumps(row).encode()) for row in rows]

    def logged_inputs(self, request: Request) -> Any:
        assert request.items is not None
        on_offer = range(request.count) if request.mask is None else np.flatnonzero(request.mask)
        records = [{"id": request.items[at], **request.inputs.features[at]} for at in on_offer]
        for record, at in zip(records, on_offer, strict=True):
            if request.inputs.scores[at] is not None:
                record["score"] = request.inputs.scores[at]
        return records

    def rows(self, requests: list[Request]) -> Rows:
        items: list[Any] = []
        features = []
        outputs = []
        is_scored = []
        contexts = []
        for request in requests:
            items += request.items or []
            features += request.inputs.features
            outputs += request.inputs.outputs
            is_scored += [request.inputs.is_scored] * request.count
            contexts += request.context_by_row()
        return self._as_rows(items, features, outputs, is_scored, contexts)

    def stored_rows(self, observations: Sequence[Observation]) -> Iterator[tuple[list[int], Rows]]:
        # A row holds its score, which says nothing about a ranker of another version.
        indices = [
            index
            for index, observation in enumerate(observations)
            if self.policy is not None or observation.version == self.version
        ]
        if not indices:
            return
        own = [observations[index] for index in indices]
        stored = b",".join([observation.row[1] for observation in own])
        columns = zip(*json.loads(f"[{stored.decode()}]"), strict=True)
        features, outputs, is_scored = map(list, columns)
        items = [observation.item for observation in own]
        contexts = [observation.context for observation in own]
        rows = self._as_rows(items, features, outputs, is_scored, contexts)
        rows.positions = positions_of(own)
        yield indices, rows

    def ranking(self, requests: list[Request], rows: Rows) -> np.ndarray:
        if self.policy is not None:
            return rows.outputs
        scores = [score for request in requests for score in request.inputs.scores]
        return np.array(
            [-2 * _LARGEST_SCORE if score is None else score for score in scores], float
        )

    def own_variance(self, requests: list[Request]) -> np.ndarray | None:
        if self.policy is None:
            return None
        return np.concatenate([request.inputs.variances for request in requests])

    def state_dict(self, weights: bool) -> dict[str, Any]:
        has_policy = weights and self.policy is not None
        return {"policy": self.policy.state_dict() if self.policy and has_policy else None}

    def _as_rows(
        self,
        items: list[Any],
        features: list[dict[str, Any]],
        outputs: list[float],
        is_scored: list[bool],
        contexts: list[Any],
    ) -> Rows:
        if self._segments:
            contexts = self._with_segments(features, contexts)
        scores = np.array(outputs, float)
        return Rows(
            items,
            scores,
            {OUTPUT: scores[:, None], UNSCORED: np.array(is_scored, float)[:, None]},
            features if any(features) else None,
            contexts if any(contexts) else None,
        )

    def _with_segments(self, features: list[dict[str, Any]], contexts: list[Any]) -> list[Any]:
        """Return the rows' contexts, with each segment as a level, wherever it was given."""
        joined: list[Any] = []
        for record, context in zip(features, contexts, strict=True):
            given = (context or {}) | record
            levels = {key: str(given[key]) for key in self._segments if given.get(key) is not None}
            merged = (context or {}) | levels
            # Equal contexts that are one object are read once.
            joined.append(joined[-1] if joined and joined[-1] == merged else merged)
        return joined

    def _outputs(self, scores: list[Any]) -> tuple[list[float], bool]:
        """Return the scores on the loss's scale, and whether any of them is a real prediction.

        A missing score takes the others' median. A probability of 0 or 1 would write an item off,
        or all the others, so it is put just below that median or just above the best.
        """
        if self._takes_probabilities and {*map(type, scores)} == {float}:
            outputs: list[Any] = [log(p / (1 - p)) for p in scores if _CERTAIN < p < 1 - _CERTAIN]
            if len(outputs) == len(scores):
                return outputs, True
        outputs = list(map(self._prediction, scores))
        real = [output for output in outputs if output is not None]
        if len(real) == len(outputs):
            return real, True
        middle = statistics.median(real or [0.0])
        stand_ins = {
            None: middle,
            0: middle - _VERDICT_STEP,
            1: max(real, default=0.0) + _VERDICT_STEP,
        }
        return [
            stand_ins[score and round(score)] if output is None else output
            for score, output in zip(scores, outputs, strict=True)
        ], bool(real)

    def _prediction(self, score: Any) -> float | None:
        if score is None:
            return None
        if not isinstance(score, int | float) or not abs(score) <= _LARGEST_SCORE:
            raise BanditError(f"A score must be a number, but is {score!r}.")
        if not self._takes_probabilities:
            return float(score)
        if _CERTAIN < score < 1 - _CERTAIN:
            return log(score / (1 - score))
        if not 0 <= score <= 1:
            raise BanditError(
                f"A score must be a probability, but is {score!r}. For a ranker's raw margins, "
                "set returns='logit'."
            )
        return None

    def _score_by_policy(
        self, features: list[dict[str, Any]], ids: list[Any], contexts: list[Any]
    ) -> Scored:
        assert self.policy is not None
        records = [record | {"id": id} for record, id in zip(features, ids, strict=True)]
        # A log's rows each have a context of their own, and may name one item twice.
        is_request = len(contexts) == 1 and len(set(map(str, ids))) == len(ids)
        groups = [records] if is_request else [[record] for record in records]
        contexts = contexts * (len(groups) // len(contexts))
        parts = map(self.policy.posterior, groups, contexts)
        mean, std = (np.concatenate(column) for column in zip(*parts, strict=True))
        return Scored(features, [None] * len(ids), mean.tolist(), True, np.square(std).tolist())


def _read_dicts(candidates: Any) -> tuple[list[dict[str, Any]], list[Any], list[Any]]:
    """Return checked copies of the candidates' features, their ids, and their scores."""
    try:
        ids = [record.get("id") for record in candidates]
    except (AttributeError, TypeError):
        ids = []
    if not ids or not isinstance(candidates, list | tuple):
        raise BanditError(
            'Without a torch model, the candidates must be a list of dicts, as in [{"id": "a"}].'
        )
    scores = [record.get("score") for record in candidates]
    is_bare = sum(map(len, candidates)) == 2 * len(ids) - scores.count(None)
    if is_bare and {*map(type, ids), *map(type, scores)} <= _PLAIN_TYPES:
        features = [_NO_FEATURES] * len(ids)
    else:
        features = [read_record(record, "A candidate") for record in candidates]
        ids = [record.pop("id", None) for record in features]
        scores = [record.pop("score", None) for record in features]
    if not {*map(type, ids)} <= {str, int}:
        raise BanditError("Each candidate needs an id, which is text or a whole number.")
    return features, ids, scores
