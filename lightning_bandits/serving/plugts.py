"""The classes that users wrap their models in."""

import logging
import math
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from pathlib import Path
from typing import Any, ClassVar, Concatenate, ParamSpec, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from lightning_bandits.errors import BanditError
from lightning_bandits.io import storage
from lightning_bandits.serving.decision import Decision
from lightning_bandits.serving.decision_log import DecisionLog
from lightning_bandits.serving.export import export_posterior
from lightning_bandits.serving.learner import Learner, one_round
from lightning_bandits.serving.options import Options
from lightning_bandits.serving.pending import Pending, Waiting
from lightning_bandits.serving.policy import WRAPPED_MODEL
from lightning_bandits.serving.requests import (
    Candidates,
    Layout,
    Request,
    Values,
    join_inputs,
    read_context,
    read_items,
    read_mask,
    read_reward,
)
from lightning_bandits.serving.sampling import Scores

_FIXED = {"loss", "seed", "lam", "head", "layers", "precision", "window", "max_history"}

Given = ParamSpec("Given")
Result = TypeVar("Result")


def _exclusive(
    method: Callable[Concatenate[Any, Given], Result],
) -> Callable[Concatenate[Any, Given], Result]:
    """Run under the agent's lock, and outside the caller's inference mode, whose tensors cannot be refit."""

    @wraps(method)
    def guarded(self: Any, /, *arguments: Given.args, **keywords: Given.kwargs) -> Result:
        if torch.is_inference_mode_enabled():
            with torch.inference_mode(False):
                return guarded(self, *arguments, **keywords)
        with self.lock, torch.set_grad_enabled(False):
            return method(self, *arguments, **keywords)

    return guarded


class PlugTS:
    """Thompson sampling on the last layer of any nn.Module that ends in a Linear, or a Linear and a sigmoid.

    `log` is a file that finished decisions are appended to. The other keywords, such as `nu`, `loss` and
    `seed`, are the fields of `lightning_bandits.serving.options.Options`.
    """

    _preset: ClassVar[dict[str, Any]] = {}

    def __init__(self, model: nn.Module, *, log: str | Path | None = None, **options: Any) -> None:
        self.options = Options.read(self._preset | options)
        if self.options.default_reward is not None:
            read_reward(self.options.default_reward, self.options.loss)
        self.model = model
        self.lock = threading.RLock()
        """Hold it while another thread changes the model."""
        with torch.inference_mode(False):
            self._learner = Learner(model, self.options)
        self._pending, self._random = Pending(), np.random.default_rng(self.options.seed)
        self._log = None if log is None else DecisionLog(log)
        self._warned_of_expiry = False

    @property
    def pending(self) -> int:
        """How many decisions await a reward."""
        return len(self._pending)

    @_exclusive
    def select(
        self,
        candidates: Candidates,
        *,
        mask: Values | None = None,
        items: Values | None = None,
        context: Mapping[str, Any] | None = None,
    ) -> Decision:
        """Choose among the candidates whose `mask` is True. `items` and `context` are for the log."""
        return self._decide([self._request(candidates, mask, items, context)])[0]

    @_exclusive
    def select_batch(
        self,
        requests: Sequence[Candidates],
        *,
        masks: Sequence[Values | None] | None = None,
        items: Sequence[Values | None] | None = None,
        contexts: Sequence[Mapping[str, Any] | None] | None = None,
    ) -> list[Decision]:
        """`select` for requests of any sizes, with one pass through the model."""
        extras: list[Any] = [[None] * len(requests) if x is None else x for x in (masks, items, contexts)]
        if isinstance(requests, Mapping) or any(len(extra) != len(requests) for extra in extras):
            raise BanditError("requests must be a list, and masks, items and contexts lists of its length.")
        if not len(requests):
            return []
        layout = self._learner.layout  # if it is still open, the first request settles it for the others
        layout = layout.like(layout.read(requests[0])[0])
        return self._decide([self._request(*parts, layout=layout) for parts in zip(requests, *extras, strict=True)])

    @_exclusive
    def select_slate(
        self,
        candidates: Candidates,
        k: int,
        *,
        mask: Values | None = None,
        items: Values | None = None,
        context: Mapping[str, Any] | None = None,
    ) -> list[Decision]:
        """The `k` highest of one draw, best first. Each place is a decision that takes its own reward."""
        request = self._request(candidates, mask, items, context)
        offered = request.count if request.mask is None else request.mask.sum()
        if not isinstance(k, int | np.integer) or not 1 <= k <= offered:
            raise BanditError(f"k must be from 1 to the {offered} candidates on offer, but is {k!r}.")
        return self._decide([request], k)

    @_exclusive
    def probabilities(self, candidates: Candidates, *, mask: Values | None = None) -> Tensor:
        """(K,): how likely `select` is to choose each candidate. Changes nothing."""
        request = self._request(candidates, mask)
        return _scores(request, *self._learner.posterior(request.inputs)).probabilities()

    @_exclusive
    def posterior(self, candidates: Candidates) -> tuple[Tensor, Tensor]:
        """The (K,) means and deviations that scores are drawn with. Changes nothing."""
        mean, std = self._learner.posterior(self._learner.layout.read(candidates)[0])
        return torch.tensor(mean), torch.tensor(std)

    @_exclusive
    def observe(self, id: int, reward: float) -> None:
        """Learn from the reward of an earlier decision."""
        self._finish([self._pending.find(id)], read_reward(reward, self.options.loss))

    @_exclusive
    def expire(self, older_than: float = 0.0) -> int:
        """Stop waiting for decisions made at least that many seconds ago, and say how many there were."""
        return self._expire(len(self._pending), older_than or -math.inf)

    @_exclusive
    def warm_start(self, shown: Candidates, rewards: Values | None = None) -> None:
        """Add rows that were shown in the past to Z and, with their rewards, to the history."""
        inputs, count = self._learner.layout.read(shown)
        known = None
        if rewards is not None:
            listed = rewards.reshape(-1).tolist() if isinstance(rewards, Tensor | np.ndarray) else rewards
            known = [read_reward(reward, self.options.loss) for reward in listed]
            if len(known) != count:
                raise BanditError(f"There are {count} rows but {len(known)} rewards.")
        self._learner.take_in(inputs, known)

    @_exclusive
    def rebuild(self) -> None:
        """Sum Z afresh over the history, at the model's current weights."""
        self._learner.rebuild()

    @_exclusive
    def export(self, path: str | Path, example: Candidates | None = None) -> None:
        """Write `posterior` as a torch.export program (.pt2) or as ONNX (.onnx), for any number of rows."""
        learner = self._learner
        inputs = learner.example if example is None else learner.layout.read(example)[0]
        if inputs is None:
            raise BanditError("The model has seen no candidates yet. Pass some to export as its example.")
        export_posterior(Path(path), learner.explorer(inputs), learner.network, inputs, one_round)

    @_exclusive
    def save(self, path: str | Path) -> None:
        """Write everything, the model's weights included. A failed write leaves an earlier file as it was."""
        content = {
            "variant": next(name for name in _VARIANTS if isinstance(self, _VARIANTS[name])),
            "options": self.options.model_dump(),
            "learner": self._learner.state_dict(),
            "pending": self._pending.state_dict(),
            "random": self._random.bit_generator.state,
        }
        storage.save(Path(path), WRAPPED_MODEL, content)

    @classmethod
    def load(
        cls,
        path: str | Path,
        model: nn.Module | None = None,
        *,
        log: str | Path | None = None,
        **options: Any,
    ) -> "PlugTS":
        """Go on from a saved file, whose weights are written into `model`. Keywords replace saved options."""
        content = storage.load(Path(path), WRAPPED_MODEL, "policy")
        if content["kind"] != WRAPPED_MODEL:
            raise BanditError(f"{path} is a policy from train.py. Open it with load_policy(path).")
        if model is None:
            raise BanditError(f"{path} holds weights but no code. Pass the model: PlugTS.load(path, model).")
        if changed := sorted(key for key in _FIXED & options.keys() if options[key] != content["options"][key]):
            raise BanditError(f"{', '.join(changed)} cannot change: the saved state depends on it.")
        kind = _VARIANTS[content["variant"]] if cls in _VARIANTS.values() else cls
        agent = kind(model, log=log, **content["options"] | options)
        with torch.inference_mode(False), torch.no_grad():
            agent._learner.load_state_dict(content["learner"])
            agent._pending.load_state_dict(content["pending"])
        agent._random.bit_generator.state = content["random"]
        return agent

    def _request(
        self,
        candidates: Candidates,
        mask: Values | None,
        items: Values | None = None,
        context: Mapping[str, Any] | None = None,
        *,
        layout: Layout | None = None,
    ) -> Request:
        inputs, count = (layout or self._learner.layout).read(candidates)
        return Request(inputs, count, read_mask(mask, count), read_items(items, count), read_context(context))

    def _decide(self, requests: list[Request], places: int = 1) -> list[Decision]:
        options = self.options
        inputs = requests[0].inputs if len(requests) == 1 else join_inputs([one.inputs for one in requests])
        if (count := len(requests) * places) > options.max_pending:
            raise BanditError(f"{count} decisions at once are more than max_pending, {options.max_pending}.")
        mean, std = self._learner.posterior(inputs)
        self._learner.accept(inputs)
        if options.expire_after or len(self._pending) + count > options.max_pending:
            self._expire(options.max_pending - count, options.expire_after or math.inf)
        decisions, start = [], 0
        for request in requests:
            part = slice(start, start := start + request.count)
            decisions += self._draw(request, _scores(request, mean[part], std[part]), places)
        return decisions

    def _draw(self, request: Request, scores: Scores, places: int) -> list[Decision]:
        slate = scores.draw(self._random, places)[0].tolist()
        chances: Sequence[tuple[float | None, float]] = [(None, 0.0)] * places
        if self.options.propensities:
            # A stream of its own, so that switching propensities off changes no later choice.
            chances = scores.propensities(slate, [self.options.seed, self._pending.next_id, 1])
        names = request.items
        offered: list[str] | int = names or request.count
        if request.mask is not None:
            offered = [names[k] if names else str(k) for k in request.mask.nonzero()[0].tolist()]
        decisions = []
        for place, (action, (chance, error)) in enumerate(zip(slate, chances, strict=True), 1):
            id, item = self._pending.next_id, names[action] if names else str(action)
            waiting = Waiting(id, time.time(), offered, item, chance, request.context, place if places > 1 else None)
            self._pending.add(waiting, request.inputs, action)
            mean, std = scores.mean.item(action), scores.std.item(action)
            decisions.append(Decision(id, action, item, chance, mean, std, error))
        return decisions

    def _finish(self, decisions: list[Waiting], reward: float) -> None:
        """Whatever can fail comes first, so that a refused reward can be offered again."""
        rows, count = self._learner.layout.read(self._pending.rows(decisions))
        self._learner.posterior(rows)
        if self._log is not None:
            self._log.write(decisions, reward)
        self._pending.remove(decisions)
        self._learner.learn(rows, [reward] * count)

    def _expire(self, room: int, age: float) -> int:
        overdue = self._pending.overdue(room, time.time() - age)
        if overdue and self.options.default_reward is not None:
            self._finish(overdue, self.options.default_reward)
        elif overdue:
            self._pending.remove(overdue)
            if not self._warned_of_expiry:
                self._warned_of_expiry = True
                logging.getLogger(__name__).warning(
                    f"Decision {overdue[0].id} expired without a reward, and is neither learned from nor "
                    "logged. If silence means no click, set default_reward=0. This is said only once."
                )
        return len(overdue)


class PlugTSP(PlugTS):
    """PlugTS-P: Z is one number that counts the rewards, so a deviation costs only a norm."""

    _preset: ClassVar[dict[str, Any]] = {"precision": "scalar"}


class PlugTSG(PlugTS):
    """PlugTS-G: the features are the gradient for `layers`, by default the last two. "all" is NeuralTS."""

    _preset: ClassVar[dict[str, Any]] = {"layers": 2}


_VARIANTS: dict[str, type[PlugTS]] = {"PlugTS-P": PlugTSP, "PlugTS-G": PlugTSG, "PlugTS": PlugTS}


def _scores(request: Request, mean: np.ndarray, std: np.ndarray) -> Scores:
    return Scores(mean if request.mask is None else np.where(request.mask, mean, -np.inf), std)
