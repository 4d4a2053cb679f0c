"""The paper's algorithm around a user's model: Z over its features, and refits of its weights."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from lightning_bandits.core.features import Factor, choose_layers
from lightning_bandits.core.linalg import with_one
from lightning_bandits.core.losses import LOSSES
from lightning_bandits.core.precision import make_precision
from lightning_bandits.core.state import restore
from lightning_bandits.core.types import ALONE, Inputs, Rounds, Team
from lightning_bandits.core.wrapped.layer_gradients import layer_of
from lightning_bandits.core.wrapped.network import ModuleNetwork, trainable_weights
from lightning_bandits.errors import BanditError
from lightning_bandits.serving.effects.model import Effects
from lightning_bandits.serving.effects.terms import Rows
from lightning_bandits.serving.export import PosteriorFunction
from lightning_bandits.serving.learners.anchored_adam import AnchoredAdam
from lightning_bandits.serving.learners.base import BaseLearner, Scores
from lightning_bandits.serving.observations import (
    BATCH_ROWS,
    Observation,
    ReplayBuffer,
)
from lightning_bandits.serving.options import Options
from lightning_bandits.serving.rankers.model import ModelRanker, copy_model, join_inputs
from lightning_bandits.serving.requests import Request, as_array

logger = logging.getLogger(__name__)


class RefitLearner(BaseLearner):
    """A score's mean is the model's output, and its variance is nu phi' Z^-1 phi.

    Every `refit_every` rewards, the model takes one Adam step on those rewards and on as many that
    are drawn from the history.
    """

    ranker: ModelRanker

    def __init__(self, ranker: ModelRanker, options: Options) -> None:
        super().__init__(ranker, options)
        if not isinstance(options.layers, list):
            # Asking for too many layers should fail now, and not at the first request.
            layers = dict.fromkeys(layer_of(name) for name, _ in ranker.model.named_parameters())
            choose_layers(list(layers) or [""], options.layers)
        self._precision_device = ranker.layout.device
        if ranker.layout.device.type == "mps":
            self._precision_device = torch.device("cpu")  # Z needs float64, which MPS lacks.
        self._unrewarded = ReplayBuffer(options.window or options.max_history)
        """The warm start's rows that came without rewards."""
        self._unrewarded_count = 0
        """How many such rows there were, in all the processes of a team."""
        self._position_model = Effects(options.loss == "logistic")
        """What a slate's lower positions lose. Refits allow for it, and so spare the items."""
        self._optimizer: AnchoredAdam | None = None
        self._unrefitted: ModelRanker | None = None
        """The model at w_1, which serves the holdout."""
        self._corrected: list[str | None] = []
        """The decisions whose rewards have changed since the last refit."""
        self._has_prior = False

    def position_effects(self, positions: np.ndarray) -> np.ndarray:
        return self._position_model.position_effects(positions)

    def posterior_function(self, example: Inputs) -> PosteriorFunction:
        self._set_prior_once(example)
        self.network.check_exportable(self.layers)
        return PosteriorFunction(self._mean_and_std, example)

    def rebuild(self) -> None:
        self._unrefitted = None
        super().rebuild()

    def _set_prior_once(self, inputs: Inputs) -> None:
        """Create Z and the optimiser, now that a run can show the model's features."""
        if self._has_prior:
            return
        options = self.options
        self.extractor = self.ranker.extractor(inputs)
        self.network = ModuleNetwork([self.extractor])
        self.network.trace(_as_one_round(inputs))
        names = self.network.layer_names
        wanted = options.layers
        if isinstance(wanted, list):
            # The network counts all the heads together as its last layer.
            wanted = [names[-1] if name in self.extractor.heads else name for name in wanted]
        self.layers = choose_layers(names, wanted)
        self._has_bias = self.extractor.has_bias
        shapes = self.network.feature_shapes(self.layers)
        self.precision = make_precision(
            options.precision, shapes, options.lam, 1, self._precision_device
        )
        self._start_optimizer()
        self._has_prior = True

    def _start_optimizer(self) -> None:
        if self.options.refit:
            self._optimizer = AnchoredAdam(self.ranker.model, self.options.seed or 0)

    def _scores(self, requests: list[Request]) -> Scores:
        inputs = join_inputs(requests)
        self._set_prior_once(inputs)
        mean, std = self._posterior(inputs)
        return Scores(mean, std, self._ranking(inputs, mean) if self.options.holdout else None)

    def _ranking(self, inputs: Inputs, mean: np.ndarray) -> np.ndarray:
        if self._optimizer is None:
            return mean
        if self._unrefitted is None:
            model = copy_model(self.ranker.model)
            self._optimizer.copy_anchors_to(model)
            self._unrefitted = ModelRanker(model, self.options.changed(refit=False))
        _, scores = self._unrefitted.extractor(inputs).run(inputs)
        return as_array(scores).ravel()

    def _posterior(self, inputs: Inputs) -> tuple[np.ndarray, np.ndarray]:
        if self.options.layers != 1:
            mean, std = self._mean_and_std(inputs)
            return as_array(mean), as_array(std)

        # The head's features need no backward pass, so it is quicker to bypass the network.
        features, scores = self.extractor.run(inputs)
        if features.element_size() < 4 or not features.is_cpu:
            dtype = torch.promote_types(features.dtype, torch.float32)
            features = features.to(self._precision_device, dtype)
        features = features.view(1, 1, *features.shape)
        if not self._has_bias:
            factors = [Factor(features)]
        elif self.options.precision == "scalar":
            # A norm can count the bias's constant 1 apart, which saves copying the features.
            factors = [Factor(features), Factor(None)]
        else:
            factors = [Factor(with_one(features))]
        variance = as_array(self.precision.variance(factors)).ravel()
        return as_array(scores).ravel(), np.sqrt(variance * self.options.nu)

    def _mean_and_std(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        mean, factors = self._score(_as_one_round(inputs))
        variance = self.precision.variance(factors)
        return mean[0, 0], (variance[0, 0] * (self.options.nu or 0.0)).sqrt()

    def _score(self, rounds: Rounds) -> tuple[Tensor, list[Factor]]:
        """Return the model's outputs and their gradient phi, on the device of Z."""
        mean, factors = self.network.score(rounds, self.layers)
        if self._precision_device == self.ranker.layout.device:
            return mean, factors
        return apply_to_collection((mean, factors), Tensor, lambda tensor: tensor.cpu())

    def _scorable(self, observations: Sequence[Observation]) -> Iterator[tuple[list[int], Any]]:
        """Yield batches of the rows that the model can score: their indices, and its outputs."""

        def run(indices: list[int], inputs: Inputs) -> Tensor:
            self._set_prior_once(inputs)
            _, scores = self.extractor.run(inputs)
            return _checked(scores[:, 0])

        return self.ranker.each_batch(observations, run)

    def _group_size(self) -> int:
        if self.options.discount < 1:
            return 1
        if not self.options.refit:
            return BATCH_ROWS
        # The reward that sets off a refit goes into Z at the new weights, and those before it at
        # the old ones. So it has to be in a group of its own.
        new_rewards = 0 if self._optimizer is None else self._optimizer.new_rewards
        return max(self.options.refit_every - new_rewards - 1, 1)

    def _learn(self, group: list[Observation]) -> None:
        """Do the algorithm's round: refit if that is due, then update Z at the new weights."""
        # The model may fail, so it runs before anything changes.
        factors = list(self._factors_by_batch(group))
        self.history.extend(group)
        if self._optimizer is not None:
            self._learn_positions([observation for observation in group if observation.position])
            self._optimizer.new_rewards += len(group)
            if self._optimizer.new_rewards >= self.options.refit_every:
                self._refit(self._optimizer)
                factors = list(self._factors_by_batch(group))
        if self.options.discount < 1 and self._has_prior:
            self.precision.discount(self.options.discount)
        for batch in factors:
            self.precision.update(batch, None, ALONE)

    def _learn_positions(self, in_slates: list[Observation]) -> None:
        outputs = np.full(len(in_slates), np.nan)
        for indices, scores in self._scorable(in_slates):
            outputs[indices] = as_array(scores)
        kept = np.flatnonzero(~np.isnan(outputs))
        same_item = [0] * len(kept)
        positions = np.array([in_slates[at].position for at in kept], int)
        rows = Rows(same_item, outputs[kept], positions=positions)
        self._position_model.learn(rows, self.limited(in_slates)[kept])

    def _refit(self, optimizer: AnchoredAdam) -> None:
        optimizer.restart_if_weights_changed()
        size = len(self.history)
        newest = range(max(size - optimizer.new_rewards, 0), size)
        uniform = optimizer.random.uniform(self.options.refit_every)[0]
        replayed = (uniform * size).long().tolist()
        corrected = [self.history.index_of(id) for id in self._corrected]
        indices = [*newest, *replayed, *corrected]
        minibatch = [self.history[index] for index in indices if index is not None]
        self._corrected = []
        optimizer.new_rewards = 0
        try:
            with torch.enable_grad(), optimizer.sparse_embeddings():
                gradients = self._loss_gradients(minibatch)
            optimizer.step(gradients, self.options.lam / size, self.options.refit_rate)
        except BanditError as error:
            logger.warning(f"A refit is left out. {error}")

    def _loss_gradients(self, minibatch: list[Observation]) -> Sequence[Tensor | None]:
        """Return the gradient of the mean loss for each trainable weight, or None if unused."""
        loss = LOSSES[self.options.loss]
        rewards = self.limited(minibatch)
        offsets = self.position_effects(np.array([row.position for row in minibatch]))
        terms = []
        for indices, scores in self._scorable(minibatch):
            output = scores.to(torch.promote_types(scores.dtype, torch.float32))
            offset = torch.tensor(offsets[indices], dtype=output.dtype).to(output)
            reward = torch.tensor(rewards[indices], dtype=output.dtype).to(output)
            # By the chain rule, this term has the same gradient as the loss.
            terms.append(output @ loss.gradient(output.detach() + offset, reward) / len(minibatch))
        weights = trainable_weights(self.ranker.model)
        if not terms or not terms[0].requires_grad or not weights:
            return []
        return torch.autograd.grad(torch.stack(terms).sum(), weights, allow_unused=True)

    def _update_precision(self, observations: Sequence[Observation], team: Team = ALONE) -> None:
        """Add phi phi' of each observation to Z."""
        batches: Iterable[list[Factor]] = self._factors_by_batch(observations)
        if team.size > 1:
            # Every process must make the same number of updates, so each makes one.
            batches = [[_join_rounds(factors) for factors in zip(*batches, strict=True)]]
        for factors in batches:
            self.precision.update(factors, None, team)

    def _factors_by_batch(self, observations: Sequence[Observation]) -> Iterator[list[Factor]]:
        def run(indices: list[int], inputs: Inputs) -> list[Factor]:
            self._set_prior_once(inputs)
            # Each row becomes a round with one candidate.
            candidates = apply_to_collection(inputs, Tensor, lambda values: values[None, :, None])
            mean, factors = self._score(Rounds(candidates=candidates))
            _checked(mean)
            return factors

        return (factors for _, factors in self.ranker.each_batch(observations, run))

    def _warm_start(self, observations: list[Observation], team: Team) -> None:
        self._update_precision(observations, team)
        observations = list(map(self._trimmed, observations))
        if observations[0].reward is None:
            self._unrewarded.extend(observations)
            self._unrewarded_count += len(observations) * team.size
        else:
            self.history.extend(observations)
            self._slide_window(len(observations))

    def _change_reward(self, observation: Observation, old: float, new: float, raw: float) -> None:
        """Z holds no reward, and refits read theirs from the history.

        But a refit may have seen this one as new, so the next sees it once more.
        """
        index = self.history.index_of(observation.id)
        if self._optimizer is not None and index is not None:
            is_unfitted = index >= len(self.history) - self._optimizer.new_rewards
            if not is_unfitted and observation.id not in self._corrected:
                self._corrected.append(observation.id)

    def _forget(self, removed: list[Observation], rewards: np.ndarray, from_scratch: bool) -> None:
        if not from_scratch or self._optimizer is None:
            self._rebuild(retrained=True)
            return
        self._optimizer.copy_anchors_to(self.ranker.model)
        self._start_optimizer()
        self._position_model = Effects(self.options.loss == "logistic")
        self._corrected = []
        earlier = self.history
        self.history = ReplayBuffer(earlier.capacity)
        self._largest = []
        self._rebuild(retrained=True)
        other_rows = self._other_rows
        self.learn(list(earlier))
        self._other_rows = other_rows
        self.history.total = earlier.total

    def _rebuild(self, retrained: bool) -> None:
        if not retrained:
            self._unrewarded = ReplayBuffer(self._unrewarded.capacity)
            self._unrewarded_count = 0
        before = [tensor.clone() for tensor in self.precision.tensors()] if self._has_prior else []
        try:
            if self._has_prior:
                self.precision.discount(0)
            self._update_precision(list(self._unrewarded))
            if self._has_prior and self._unrewarded:
                # The rows that were kept stand for all, so their sum is scaled up.
                self.precision.discount(self._unrewarded_count / len(self._unrewarded))
            self._update_precision(list(self.history))
        except BaseException:  # The device may have run out of memory.
            if before:
                restore(self.precision.tensors(), before)
            raise

    def _take_over(self, other: dict[str, Any]) -> None:
        self._load_rows(other)
        self._rebuild(retrained=True)

    def _catch_up(self, missed: list[Observation], other: dict[str, Any]) -> None:
        self._update_precision(missed)

    def _learned_state(self) -> dict[str, Any]:
        return {
            "precision": self.precision.tensors() if self._has_prior else None,
            "refit": None if self._optimizer is None else self._optimizer.state_dict(),
            "corrected": list(self._corrected),
            "unrewarded": self._unrewarded.state_dict(),
            "unrewarded_count": self._unrewarded_count,
            "positions": self._position_model.state_dict(),
        }

    def _load_learned_state(self, state: dict[str, Any]) -> None:
        self._load_rows(state)
        if state["precision"] is None or self.ranker.example is None:
            return
        self._set_prior_once(self.ranker.example)
        restore(self.precision.tensors(), state["precision"])
        self._corrected = list(state["corrected"])
        if self._optimizer is not None:
            self._optimizer.load_state_dict(state["refit"])

    def _load_rows(self, state: dict[str, Any]) -> None:
        """Load the parts of a state that hold for any model."""
        self._unrewarded.load_state_dict(state["unrewarded"])
        self._unrewarded_count = state["unrewarded_count"]
        self._position_model.load_state_dict(state["positions"])


def _checked(scores: Tensor) -> Tensor:
    if not scores.isfinite().all():
        raise BanditError("The model's score is NaN or infinite.")
    return scores


def _as_one_round(inputs: Inputs) -> Rounds:
    """Return K rows as the candidates of one round of one seed."""
    return Rounds(candidates=apply_to_collection(inputs, Tensor, lambda values: values[None, None]))


def _join_rounds(factors: Sequence[Factor]) -> Factor:
    """Concatenate one layer's factors along the axis of rounds."""
    joined: dict[str, Any] = {}
    for field in ("inputs", "gradients", "index"):
        parts = [getattr(factor, field) for factor in factors]
        if parts[0] is not None:
            joined[field] = torch.cat(parts, 1)
    return replace(factors[0], **joined)
