"""The classes that users wrap their models in."""

import threading
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Concatenate, Literal, Never, ParamSpec, TypeVar

import torch
from torch import Tensor, nn

from lightning_bandits.core.types import Team
from lightning_bandits.core.wrapped.inspection import Returns
from lightning_bandits.core.wrapped.outputs import Output
from lightning_bandits.errors import BanditError
from lightning_bandits.io import storage
from lightning_bandits.migrations import POLICY, WRAPPED_MODEL
from lightning_bandits.serving.decisions import Decision
from lightning_bandits.serving.export import export_posterior
from lightning_bandits.serving.learners.effects_learner import ItemStats
from lightning_bandits.serving.options import Options, merge_options
from lightning_bandits.serving.rankers.model import ModelRanker, weights_checksum
from lightning_bandits.serving.requests import (
    Candidates,
    Id,
    Values,
    as_list,
    read_event,
    read_id,
    read_ids,
    read_reward,
    read_rewards,
)
from lightning_bandits.serving.selection import Mixture, decide
from lightning_bandits.serving.stats import Stats
from lightning_bandits.serving.worker import Worker

Context = Mapping[str, Any]

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def _locked(
    method: Callable[Concatenate[Any, Arguments], Result],
) -> Callable[Concatenate[Any, Arguments], Result]:
    """Run a method under the agent's lock, without gradients, and outside inference mode.

    Tensors that were made in the caller's inference mode could not be refit later.
    """

    @wraps(method)
    def locked(self: Any, /, *arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        if torch.is_inference_mode_enabled():
            with torch.inference_mode(False):
                return locked(self, *arguments, **keywords)
        with self._worker.lock, torch.set_grad_enabled(False):
            return method(self, *arguments, **keywords)

    return locked


class PlugTS:
    """Thompson sampling on top of any ranker, or of none.

    Without a model, candidates are plain dicts, and it learns effects for their items and features.
    With a torch model and `item_key` or `item_effects`, it learns such effects on top of the model.
    Neither has anything to tune. With a model alone it is the paper's algorithm: a precision matrix
    Z over the last layer's inputs, and small refits of a copy of the weights.

    Args:
        model: It takes a (K, ...) tensor or a dict of them, and is already on its device.
        item_key: The input that holds each candidate's item id: a key of the dict, or a column of
            the tensor.
        item_effects: Learn items' effects by the names that each request gives as `items`.
        segments: Keys of the inputs or of `context`. Each item gets an effect in each segment.
        holdout: The share of requests that the ranker serves alone, for `stats()["lift"]`.
        learn_head: Beside items' effects, learn a correction to the last layer's weights.
        output: Which of several outputs is the score: a key, a position, or a function of what the
            model returns.
        returns: Whether the score is a "logit" or a "probability". By default that is found out.
        head: The layer or layers whose inputs are the features. By default that is the last Linear
            of every branch.
        loss: "logistic" takes rewards from 0 to 1, and draws on the logit. "squared" takes any.
        nu: The share of the posterior's variance to draw with. At 0 the agent is greedy. By
            default it is 0.05 for the paper's algorithm, and effects are explored by how long
            their item has been on offer.
        max_gap: Never explore a candidate whose mean is more than this below the best one's.
        propensities: Whether decisions carry the probability with which they were made.
        seed: Makes the draws repeat. Without it, every process, load and copy draws apart.
        lam: The paper's lambda. It is the prior precision, and the weight of the pull towards the
            wrapped weights.
        layers: The layers whose gradient is the feature map: the last N, "all", or a list of names.
        precision: The form of Z. By default it is full up to 2^20 entries, and diagonal above.
        refit: Whether rewards change the trainable parameters of a copy of the model. By default
            they do, unless there are item effects.
        refit_every: How many rewards make one Adam step.
        refit_rate: Adam's learning rate. At ten times the default, noisy clicks already wear down a
            well-trained model.
        max_history: How many of the newest rewards are kept for refits and rebuilds.
        window: Keep this many rewards in place of `max_history`, and forget older ones altogether.
        discount: The share of what has been learned that is kept at each reward.
        max_pending: A silent decision counts at the latest when this many more have been made. It
            still takes rewards through its window.
        expire_after: The window: how many seconds a decision takes rewards for. By default, 600.
        default_reward: What silence earns. With "auto" that is 0, until a negative reward is seen.
            From then on, or with None, a silent decision is neither learned from nor logged.
        log: A file that gets a line for each decision that counts.
        log_inputs: Record all the candidates' inputs with each decision, so that other models can
            be judged on the log. By default that is done for plain dicts.
        store: The URL of a SQLite or PostgreSQL database, through which processes share decisions
            and rewards.
        model_version: What to call this ranker. By default it is a checksum of the weights.
        sync_every: Seconds between looks at the other workers' rewards.
        store_timeout: Seconds to wait for a store that does not answer.
        on_store_error: What `select` does while the store is unreachable. It may "raise"
            StoreError, or "serve" the decision and store it later.

    Examples:
        >>> agent = PlugTS()
        >>> decision = agent.select([{"id": "a"}, {"id": "b"}], context={"plan": "free"})
        >>> agent.observe(decision.id, reward=1.0)
    """

    _defaults: ClassVar[dict[str, Any]] = {}
    """The options in which a subclass differs by default."""

    def __init__(
        self,
        model: nn.Module | None = None,
        *,
        item_key: str | int | None = None,
        item_effects: bool = False,
        segments: list[str] | None = None,
        holdout: float = 0.0,
        learn_head: bool = False,
        output: Output | None = None,
        returns: Returns = "auto",
        head: str | list[str] | None = None,
        loss: Literal["logistic", "squared"] = "logistic",
        nu: float | None = None,
        max_gap: float | None = None,
        propensities: bool = True,
        seed: int | None = None,
        lam: float = 1.0,
        layers: int | Literal["all"] | list[str] | None = None,
        precision: Literal["auto", "full", "diagonal", "scalar"] | None = None,
        refit: bool | None = None,
        refit_every: int = 32,
        refit_rate: float = 0.0001,
        max_history: int = 100_000,
        window: int | None = None,
        discount: float = 1.0,
        max_pending: int | None = None,
        expire_after: float | None = None,
        default_reward: float | Literal["auto"] | None = "auto",
        log: str | Path | None = None,
        log_inputs: bool | None = None,
        store: str | None = None,
        model_version: str | None = None,
        sync_every: float = 1.0,
        store_timeout: float = 2.0,
        on_store_error: Literal["raise", "serve"] = "raise",
        **misspelt: Never,
    ) -> None:
        arguments = dict(locals())
        given = {
            name: arguments[name] for name in Options.model_fields if arguments[name] is not None
        }
        given["default_reward"] = default_reward
        given["item_effects"] = item_effects or model is None
        # Options refuses a misspelt keyword, and suggests the right one.
        options = Options.read(self._defaults | given | misspelt)
        self._worker = Worker(model, options, log)
        if store is not None:
            self._connect(store)

    @property
    def lock(self) -> threading.RLock:
        """Every call holds it. Hold it yourself while another thread changes the model."""
        return self._worker.lock

    @property
    def options(self) -> Options:
        """The options that the agent runs with."""
        return self._worker.learner.options

    @property
    def model(self) -> nn.Module | None:
        """The model that serves. If it is refit, that is a copy. Assigning one is a `swap`."""
        ranker = self._worker.learner.ranker
        if not isinstance(ranker, ModelRanker):
            return None
        return ranker.model if ranker.is_copy else ranker.given_model

    @model.setter
    def model(self, model: nn.Module) -> None:
        self.swap(model)

    @property
    def nu(self) -> float | None:
        """The share of the posterior's variance to draw with. It can be assigned."""
        return self.options.nu

    @nu.setter
    def nu(self, nu: float | None) -> None:
        self._change_options(nu=nu)

    @property
    def max_gap(self) -> float | None:
        """How far below the best mean a candidate may be explored. It can be assigned."""
        return self.options.max_gap

    @max_gap.setter
    def max_gap(self, max_gap: float | None) -> None:
        self._change_options(max_gap=max_gap)

    @property
    def expire_after(self) -> float:
        """The window, in seconds. It can be assigned, and then holds for a store's every worker."""
        return self.options.expire_after

    @expire_after.setter
    def expire_after(self, seconds: float) -> None:
        self._change_options(expire_after=seconds)

    @property
    def pending(self) -> int:
        """How many decisions have had no reward, and may still get one."""
        return self.stats()["pending"]

    @property
    def items(self) -> list[Any]:
        """The ids or names of the items that have an effect."""
        with self.lock:
            return self._worker.learner.items()

    @_locked
    def select(
        self,
        candidates: Candidates,
        *,
        mask: Values | None = None,
        items: Values | None = None,
        context: Context | None = None,
        explore: bool = True,
        id: Id | None = None,
    ) -> Decision:
        """Choose one candidate.

        Args:
            candidates: The model's input, with a row for each candidate. Without a model, a list of
                dicts, each with an `id`, and perhaps an outside ranker's `score` and any features.
            mask: False for the candidates that are not on offer.
            items: The candidates' names, for the log and for `item_effects`.
            context: Plain values about the request, for the log and for `segments`. Without a
                model, all of them are learned from.
            explore: If False, the highest mean is chosen. Its reward is still learned from.
            id: An id of your own for the decision, which no other decision has had.

        Returns:
            The decision. Pass its `id` to `observe` once the reward is known.

        Raises:
            BanditError: If an argument is unusable. The agent is then unchanged.
            StoreError: If the store is unreachable, unless `on_store_error` is "serve".
        """
        worker = self._worker.caught_up()
        request = worker.read_request(candidates, mask, items, context)
        if id is not None:
            request.ids = [read_id(id)]
        return decide(worker.tracker, worker.random, [request], explore)[0]

    @_locked
    def select_batch(
        self,
        requests: Sequence[Candidates],
        *,
        masks: Sequence[Values | None] | None = None,
        items: Sequence[Values | None] | None = None,
        contexts: Sequence[Context | None] | None = None,
        explore: bool = True,
        ids: Values | None = None,
    ) -> list[Decision]:
        """Do `select` for several requests, with one forward pass for each shape of row.

        Args:
            requests: Each request's candidates. Their numbers may differ.
            masks: Each request's `mask`, or None for one that has none.
            items: Each request's `items`, likewise.
            contexts: Each request's `context`, likewise.
            explore: If False, the highest means are chosen.
            ids: An id of your own for each decision.

        Returns:
            A decision for each request.
        """
        count = len(requests)
        nothing = [None] * count
        masks = nothing if masks is None else masks
        items = nothing if items is None else items
        contexts = nothing if contexts is None else contexts
        if isinstance(requests, Mapping) or not len(masks) == len(items) == len(contexts) == count:
            raise BanditError(
                "requests must be a list, and masks, items and contexts lists of its length."
            )
        if count == 0:
            return []

        worker = self._worker.caught_up()
        checked = list(map(worker.read_request, requests, masks, items, contexts))
        own_ids = read_ids(ids, count)
        if own_ids is not None:
            for request, id in zip(checked, own_ids, strict=True):
                request.ids = [id]
        return decide(worker.tracker, worker.random, checked, explore)

    @_locked
    def select_slate(
        self,
        candidates: Candidates,
        k: int,
        *,
        mask: Values | None = None,
        items: Values | None = None,
        context: Context | None = None,
        explore: bool = True,
        ids: Values | None = None,
    ) -> list[Decision]:
        """Choose the `k` candidates with the highest scores in one draw.

        Args:
            candidates: The model's input, with a row for each candidate.
            k: How many to choose. The slate is shorter if fewer are on offer.
            mask: False for the candidates that are not on offer.
            items: The candidates' names, for the log and for `item_effects`.
            context: Plain values about the request, as for `select`.
            explore: If False, the candidates are ranked by their means.
            ids: `k` ids of your own, one for each position.

        Returns:
            A decision for each position, best first. Each of them takes its own reward.
        """
        worker = self._worker.caught_up()
        request = worker.read_request(candidates, mask, items, context)
        slate_size = request.slate_size(k)
        own_ids = read_ids(ids, k)
        if own_ids is not None:
            request.ids = own_ids[:slate_size]
        return decide(worker.tracker, worker.random, [request], explore, slate_size)

    def probabilities(
        self,
        candidates: Candidates,
        *,
        mask: Values | None = None,
        items: Values | None = None,
        context: Context | None = None,
    ) -> Tensor:
        """Return how likely `select` is to choose each candidate. No decision is made.

        Args:
            candidates: The model's input, with a row for each of K candidates.
            mask: False for the candidates that are not on offer.
            items: The candidates' names, for `item_effects`.
            context: The request's, as for `select`.

        Returns:
            A (K,) tensor that sums to 1.
        """
        return self.slate_probabilities(candidates, 1, mask=mask, items=items, context=context)[0]

    @_locked
    def slate_probabilities(
        self,
        candidates: Candidates,
        k: int,
        *,
        mask: Values | None = None,
        items: Values | None = None,
        context: Context | None = None,
    ) -> Tensor:
        """Return how likely `select_slate` is to put each candidate at each position.

        No decision is made.

        Args:
            candidates: The model's input, with a row for each of K candidates.
            k: The length of the slate. It is shorter if fewer candidates are on offer.
            mask: False for the candidates that are not on offer.
            items: The candidates' names, for `item_effects`.
            context: The request's, as for `select`.

        Returns:
            A (positions, K) tensor. The rows below the first are estimated by sampling.
        """
        worker = self._worker.caught_up(is_looking=True)
        request = worker.read_request(candidates, mask, items, context)
        mixture = Mixture(worker.learner.scores([request]), [request], self.options)
        return torch.from_numpy(mixture.slate_probabilities(request.slate_size(k)))

    @_locked
    def posterior(
        self, candidates: Candidates, *, items: Values | None = None, context: Context | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the Gaussians that the candidates' scores are drawn from. No decision is made.

        Args:
            candidates: The model's input, with a row for each of K candidates.
            items: The candidates' names, for `item_effects`.
            context: The request's, as for `select`.

        Returns:
            The (K,) means and the (K,) deviations. Under the logistic loss they are of logits.
        """
        worker = self._worker.caught_up(is_looking=True)
        request = worker.read_request(candidates, None, items, context)
        mean, std, *_ = worker.learner.scores([request])
        dtype = torch.promote_types(worker.learner.ranker.float_dtype, torch.float32)
        return torch.tensor(mean, dtype=dtype), torch.tensor(std, dtype=dtype)

    @_locked
    def observe(self, id: Id, reward: float, event: str | None = None) -> bool:
        """Report a reward of an earlier decision. Silence needs no report.

        Args:
            id: The decision's id.
            reward: What it earned. Under the logistic loss, its rewards add up to at most 1.
            event: Names one of several rewards, such as "purchase". They add up.

        Returns:
            Whether the reward counted. It does not if that event has been reported already, or if
            the decision's window has closed.

        Raises:
            BanditError: If the id is unknown or the reward is unusable.
            StoreError: If the store is unreachable, or lacks the id. Send the reward again later.
        """
        rewards = [read_reward(reward, self.options.loss)]
        return self._worker.claimed().observe([read_id(id)], rewards, read_event(event))[0]

    @_locked
    def observe_batch(self, ids: Values, rewards: Values, event: str | None = None) -> list[bool]:
        """Do `observe` for several decisions at once. If one is refused, none counts.

        Args:
            ids: The decisions' ids.
            rewards: What each earned.
            event: The name that all these rewards have.

        Returns:
            Whether each reward counted.
        """
        checked = list(map(read_id, as_list(ids)))
        values = read_rewards(rewards, len(checked), self.options.loss)
        return self._worker.claimed().observe(checked, values, read_event(event))

    @_locked
    def retract(self, id: Id) -> bool:
        """Take a decision out of what has been learned, the statistics, the store and the log.

        Args:
            id: The decision's id. It takes no reward afterwards.

        Returns:
            Whether there was anything left of it to take out.
        """
        return self._worker.claimed().retract(read_id(id))

    @_locked
    def expire(self, older_than: float = 0.0) -> int:
        """Close windows now, as a simulation may want to. Silent decisions earn `default_reward`.

        Args:
            older_than: Close only those of decisions that were made this many seconds ago or more.

        Returns:
            How many decisions expired without a reward.
        """
        return self._worker.claimed().expire(older_than)

    @_locked
    def learn(
        self,
        rows: Candidates,
        rewards: Values,
        *,
        items: Values | None = None,
        positions: Values | None = None,
        contexts: Sequence[Context | None] | None = None,
    ) -> None:
        """Learn from a log that the model was not trained on, as if its rewards came in turn.

        What a script passes before it serves counts once, however often the script is restarted on
        one store or saved agent.

        Args:
            rows: The model's input for what was shown, or a dict for each.
            rewards: What each row earned.
            items: The rows' names, for `item_effects`.
            positions: Their positions in slates, counted from 1.
            contexts: Each row's context.
        """
        if rewards is None:
            raise BanditError("learn needs a reward for each row. warm_start takes rows without.")
        observations = self._worker.read_log(rows, rewards, items, positions, contexts)
        self._worker.claimed().add_rows(observations)

    @_locked
    def warm_start(
        self, shown: Candidates, rewards: Values | None = None, *, items: Values | None = None
    ) -> None:
        """Tell the agent what the ranker was trained on, so that it explores that less.

        None of the model's weights change.

        Args:
            shown: The rows that it was trained on, or a sample of them.
            rewards: What each row earned, if that is at hand.
            items: The rows' names, for `item_effects`.
        """
        observations = self._worker.read_log(shown, rewards, items, trained_on=True)
        self._worker.claimed().add_rows(observations)

    @_locked
    def rebuild(self) -> None:
        """Learn again from the history, after your model or `model` has been trained in place."""
        ranker = self._worker.learner.ranker
        if isinstance(ranker, ModelRanker):
            is_retrained = weights_checksum(ranker.given_model) != ranker.given_checksum
            if is_retrained:
                self._worker.swap(ranker.given_model, self.options.model_version)
                return
        self._worker.learner.rebuild()

    @_locked
    def swap(self, model: nn.Module | None = None, version: str | None = None) -> None:
        """Go on with a retrained ranker. The pending decisions and the history are kept.

        Going back to one of the last three rankers restores what was learned with it.

        Args:
            model: The new model, unless the agent has none. Its inputs and tables may have grown.
            version: What to call it. By default it is a checksum of the weights. Without a model,
                a new version says that the scores now come from a retrained ranker.
        """
        if (model is None) != (self.model is None):
            needed = "a model" if model is None else "only a version, since this agent has no model"
            raise BanditError(f"swap takes {needed}.")
        if model is None and version is None:
            raise BanditError('swap needs the new ranker\'s name, as in swap(version="v2").')
        self._worker.swap(model, version)

    @_locked
    def stats(self) -> Stats:
        """Return counts and rates of the agent's decisions, or of all its store's workers'."""
        return self._worker.stats()

    @_locked
    def item_stats(self) -> dict[Any, ItemStats]:
        """Return each item's offers, showings, mean reward, effect and deviation, by item."""
        return self._worker.caught_up(is_looking=True).learner.item_stats()

    @_locked
    def sync(self) -> int:
        """Learn now all that is due, such as what the other workers have put into the store.

        Returns:
            How many decisions, corrections and batches of rows that was.
        """
        return self._worker.claimed().sync()

    @_locked
    def snapshot(self) -> None:
        """Put what has been learned into the store now. That also happens by itself."""
        self._worker.snapshot()

    @_locked
    def prune(self, older_than: float) -> int:
        """Take a snapshot, and then delete old decisions that no longer wait from the store.

        Args:
            older_than: Delete only the decisions that were made at least this many seconds ago.

        Returns:
            How many decisions were deleted.
        """
        return self._worker.prune(older_than)

    @_locked
    def export(self, path: str | Path, example: Candidates | None = None) -> None:
        """Write `posterior` as a program that runs without this library, for any number of rows.

        Args:
            path: Ends in .pt2 for a torch.export program, or in .onnx.
            example: Some candidates to trace the model with. They are needed only if the agent
                has not seen any yet.
        """
        learner = self._worker.learner
        ranker = learner.ranker
        if not isinstance(ranker, ModelRanker):
            raise BanditError("Only an agent with a torch model can be exported.")
        inputs = ranker.example if example is None else ranker.layout.read(example)[0]
        if inputs is None:
            raise BanditError(
                "The model has seen no candidates yet. Pass some to export as its example."
            )
        axes = learner.varying_axes(inputs)
        export_posterior(Path(path), learner.posterior_function(inputs), axes)

    @_locked
    def save(self, path: str | Path) -> None:
        """Write the whole agent to a file for `load`, the model's weights included.

        Args:
            path: The file. If the write fails, an earlier file there stays as it was.
        """
        variant = next(name for name, kind in _VARIANTS.items() if isinstance(self, kind))
        storage.save(Path(path), WRAPPED_MODEL, {"variant": variant} | self._worker.state_dict())

    @classmethod
    def load(
        cls,
        path: str | Path,
        model: nn.Module | None = None,
        *,
        weights: bool = True,
        seed: int | None = None,
        log: str | Path | None = None,
        store: str | None = None,
        allow_class_paths: bool = False,
        **options: Any,
    ) -> "PlugTS":
        """Go on from a saved agent, or start from a trained policy.

        Args:
            path: A file from `save`, or a run's policy.pt. A policy becomes an agent on plain
                dicts, which starts as that policy and learns on.
            model: The model that was wrapped, or another of its kind. It is not written to.
            weights: Serve with the saved weights. If False, the model's own serve, as in `swap`.
            seed: Draw afresh from this seed. Without it, a seeded agent's draws go on.
            log: The decision log, which the file does not remember.
            store: The store, which it does not remember either. Pending decisions move into it.
            allow_class_paths: Import the classes of your own that a policy names.
            **options: Options of `PlugTS` that replace the saved ones. Those that the learned
                state depends on cannot change.

        Returns:
            An agent of the class that was saved, or of your own subclass if you call it on that.
        """
        saved = storage.load(Path(path), WRAPPED_MODEL, POLICY)
        is_policy = saved["kind"] == POLICY
        policy_state = saved if is_policy else saved["learner"]["ranker"].get("policy")
        has_model = not is_policy and "weights" in saved["learner"]["ranker"]
        if has_model and model is None:
            raise BanditError(
                f"{path} holds weights but no code. Pass the model: PlugTS.load(path, model), or "
                "--model.class_path on the command line."
            )
        if policy_state is None and not has_model and model is not None:
            raise BanditError(f"{path} is an agent without a model. Use PlugTS.load(path).")

        policy = None
        if policy_state is not None:
            from lightning_bandits.serving.policy import Policy

            policy = Policy.from_state_dict(policy_state, allow_class_paths, model, str(path))
            model = None
        if not weights and has_model:
            options.setdefault("model_version", None)  # The saved version named other weights.
        if seed is not None:
            options["seed"] = seed
        agent_class = cls
        if is_policy:
            assert policy is not None
            options = merge_options(
                Options.read({"loss": policy.loss, "item_effects": True}).state_dict(),
                options,
                ("loss",),
            )
        else:
            options = merge_options(saved["options"], options)
            agent_class = _VARIANTS[saved["variant"]] if cls in _VARIANTS.values() else cls
        agent = agent_class(model, log=log, **options)
        agent._restore(None if is_policy else saved, policy, Path(path), weights, seed is None)
        if store is not None:
            agent._connect(store)
        return agent

    if not TYPE_CHECKING:  # A type checker that saw this would let any attribute be assigned.

        def __setattr__(self, name: str, value: Any) -> None:
            """Refuse to assign an option that would have no effect."""
            is_option = name in Options.model_fields or name in ("log", "store")
            is_users_subclass = type(self) not in _VARIANTS.values()
            if is_option and not hasattr(PlugTS, name) and not is_users_subclass:
                raise BanditError(
                    "Only nu, max_gap, expire_after and model can be assigned. "
                    f"Pass {name} to PlugTS or to its load."
                )
            super().__setattr__(name, value)

    @_locked
    def _change_options(self, **changes: Any) -> None:
        self._worker.change_options(changes)

    @_locked
    def _restore(
        self, saved: dict[str, Any] | None, policy: Any, path: Path, weights: bool, draw_on: bool
    ) -> None:
        if policy is not None:
            self._worker.start_from_policy(policy)
        if saved is not None:
            self._worker.load_state_dict(saved, path, weights, draw_on)

    @_locked
    def _connect(self, url: str) -> None:
        self._worker.connect(url)

    @_locked
    def _warm_start_in_team(self, shown: Candidates, team: Team) -> None:
        """Do `warm_start` for `PrecisionBuilder`, where each process passes its share of rows."""
        observations = self._worker.read_log(shown, None, None, trained_on=True)
        self._worker.learner.warm_start(observations, team)


class PlugTSP(PlugTS):
    """PlugTS-P: Z is one number that counts the rewards, so a deviation costs only a norm.

    It takes the arguments of `PlugTS`, with `precision="scalar"` by default.
    """

    _defaults: ClassVar[dict[str, Any]] = {"precision": "scalar"}


class PlugTSG(PlugTS):
    """PlugTS-G: the features are the gradient for `layers`. With "all" of them it is NeuralTS.

    It takes the arguments of `PlugTS`, with `layers=2` by default.
    """

    _defaults: ClassVar[dict[str, Any]] = {"layers": 2}


_VARIANTS: dict[str, type[PlugTS]] = {"PlugTS-P": PlugTSP, "PlugTS-G": PlugTSG, "PlugTS": PlugTS}
"""The classes by the names that saved files give them. The subclasses come first."""
