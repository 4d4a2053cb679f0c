"""The LightningModule: it holds the network, gets each batch's feedback and refits towards w_1.

One round of the paper's algorithm is one batch of Lightning's loop:

1. `PosteriorCallback.on_train_batch_start` draws the scores and chooses.
2. `BanditModule.training_step` gets the reward and refits the network.
3. `PosteriorCallback.on_train_batch_end` updates Z at the new weights.
"""

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self

import torch
from pytorch_lightning import Callback, LightningModule
from torch import Tensor, nn

from lightning_bandits import checkpoints, trainer_rules
from lightning_bandits.algorithm import Algorithm
from lightning_bandits.assembly import CustomParts, OwnRefit, build_network, build_reward_model
from lightning_bandits.callbacks import PosteriorCallback, Reporter
from lightning_bandits.checkpoints import Identity, RunRecord, SavedRun
from lightning_bandits.core.agent import Agent
from lightning_bandits.core.contracts import Explorer, Refit
from lightning_bandits.core.history import History
from lightning_bandits.core.types import Examples, Feedback, Inputs, Problem, Rounds
from lightning_bandits.core.wrapped.network import ModuleNetwork, OwnNetwork
from lightning_bandits.datamodules.base import BanditDataModule, Batch
from lightning_bandits.distributed import Placement, Share
from lightning_bandits.errors import BanditError
from lightning_bandits.lightning_internals import callbacks_of, run_first, set_steps_taken
from lightning_bandits.results import Results, SeedTotal


class BanditModule(LightningModule):
    """Plays a `BanditDataModule`'s rounds. One batch is one refit, and one `global_step`.

    Each `fit` with a new Trainer is a new run, unless it is given a `ckpt_path` or the module has
    just been loaded from a checkpoint.

    Args:
        algorithm: The settings, or a preset's name. By default they are those of `plugts.yaml`.
        seeds: The seeds that play side by side, or how many.
        dtype: The network's. Z is always in float64.
        share: What several devices divide: the `seeds`, or the work of one `learner`.
        network: Your own `nn.Module`, which the first seed refits in place while the others take
            copies. Or a class that each seed builds, given the sizes that it asks for, such as
            `features` and `arms`.
        explorer: Your own `Explorer`.
        refit: Your own `Refit`.
        optimizer: A torch optimiser for the built-in refit's steps, such as
            `partial(RMSprop, lr=0.01)`.
        allow_class_paths: For `load_from_checkpoint`: import the classes that its settings name.

    Attributes:
        reward_model: The network with its history and its refit, once the data's sizes are known.
        results: What the rounds have earned, up to the latest `collect`.
        extra_settings: More for the loggers, beside the algorithm's settings.
    """

    dtype: torch.dtype
    _was_moved = False

    def __init__(
        self,
        algorithm: Algorithm | str | Mapping[str, Any] | None = None,
        seeds: Sequence[int] | int = (0,),
        dtype: torch.dtype | str = torch.float32,
        share: Share = "seeds",
        *,
        network: OwnNetwork | None = None,
        explorer: Explorer | None = None,
        refit: OwnRefit | None = None,
        optimizer: OwnRefit | None = None,
        allow_class_paths: bool = False,
    ) -> None:
        super().__init__()
        if share not in ("seeds", "learner"):
            raise BanditError(f"share must be 'seeds' or 'learner', but is {share!r}.")
        self.custom_parts = CustomParts.read(network, explorer, refit, optimizer)
        self.algorithm = _read_algorithm(algorithm, self.custom_parts)
        self.seeds = _read_seeds(seeds)
        self.share = share
        self.allow_class_paths = allow_class_paths
        self.extra_settings: dict[str, Any] = {}
        self.network = network if isinstance(network, nn.Module) else None
        self.to(_read_dtype(dtype))
        self.automatic_optimization = False
        hyperparameters = {
            "algorithm": self.algorithm.algorithm_dict(),
            "seeds": self.seeds,
            "dtype": _dtype_name(self.dtype),
            "share": share,
        }
        # Loggers get `logged_settings`, which is flat as config.yaml is.
        self.save_hyperparameters(hyperparameters, logger=False)

        self.posterior_callback = PosteriorCallback()
        self._agent: Agent | None = None
        self._was_just_loaded = False
        self.results = Results(self.seeds)
        self.run_record = RunRecord()

    # A round

    def training_step(self, batch: Batch, batch_idx: int) -> None:
        """Get the feedback to the callback's choice, add it to the history, and refit."""
        assert batch.selection is not None
        feedback = self._play(batch, self.results)
        model = self.reward_model
        played = Examples.played(batch.rounds, batch.selection.action, feedback)
        batch.examples = model.remember(played)
        refit: Any = self.optimizers()
        refit.step(history=model.history, fresh=batch.examples, team=model.team)

    def on_train_epoch_end(self) -> None:
        # The rounds are played once, even if the Trainer was given no max_epochs.
        self.trainer.should_stop = True

    def _play(self, batch: Batch, results: Results) -> Feedback:
        assert batch.selection is not None
        environment = self.stream.environment
        action = batch.selection.action
        feedback = environment.respond(batch.start, batch.stop, action)
        rows = environment.tally(batch.start, batch.stop, action, feedback)
        results.add(rows, batch.selection.std)
        return feedback

    # Scoring, testing and predicting

    def forward(self, rounds: Rounds | Inputs) -> Tensor:
        """Return every seed's (S, B, K) mean scores, in the rewards' own units.

        Args:
            rounds: `Rounds`, or inputs without a seed axis: (B, ...) contexts, or (B, K, d)
                candidates.
        """
        model = self.agent.reward_model

        def for_each_seed(values: Tensor) -> Tensor:
            values = values.to(self.device, self.dtype if values.is_floating_point() else None)
            return values.expand(len(self.placement.seeds), *values.shape)

        if isinstance(rounds, Rounds):
            return model.predict(rounds)
        if model.network.problem.candidate_size:
            return model.predict(Rounds(candidates=rounds).map(for_each_seed))
        return model.predict(Rounds(context=rounds).map(for_each_seed))

    def on_test_start(self) -> None:
        self._test_results = Results(self.seeds)

    def test_step(self, batch: Batch, batch_idx: int) -> None:
        """Play the frozen policy."""
        self._play(batch, self._test_results)

    def on_test_epoch_end(self) -> None:
        self._collect_into(self._test_results)
        metrics = self._test_results.metrics()
        for name, value in metrics.items():
            if name.startswith(("regret/", "reward/")):
                # Every rank has the same value, but Lightning warns unless it may average them.
                self.log(f"test/{name}", value, sync_dist=True)

    def predict_step(self, batch: Batch, batch_idx: int) -> Tensor:
        """Return the frozen policy's (S, B) choices."""
        assert batch.selection is not None
        return batch.selection.action

    # How the run stands

    @property
    def regret(self) -> SeedTotal:
        """A torchmetrics metric, whose `compute()` gives each seed's cumulative regret."""
        return self.results.regret

    @property
    def reward(self) -> SeedTotal:
        """The same for reward."""
        return self.results.reward

    @property
    def played(self) -> int:
        """The number of rounds so far."""
        return self.agent.posterior.rounds_seen

    @property
    def seconds(self) -> float:
        """The time spent playing, over all resumptions."""
        return self.run_record.seconds

    @property
    def data(self) -> BanditDataModule:
        data = getattr(self.trainer, "datamodule", None)
        if not isinstance(data, BanditDataModule):
            raise BanditError(
                "BanditModule needs a BanditDataModule: trainer.fit(module, datamodule=...)."
            )
        return data

    @property
    def is_built(self) -> bool:
        """Whether a Trainer or a checkpoint has given the sizes to build the network for."""
        return self._agent is not None

    @property
    def agent(self) -> Agent:
        """This module's reward model with the callback's posterior, for use without a Trainer."""
        if self._agent is None:
            raise BanditError(
                "The network is built from the data's sizes: fit the module or load a checkpoint "
                "first."
            )
        is_in_place = self.placement.device == self.device and self.placement.dtype == self.dtype
        if self._was_moved or not is_in_place:
            self._move(replace(self.placement, device=self.device, dtype=self.dtype))
        return self._agent

    def collect(self) -> None:
        """Bring `results`, `regret` and `reward` up to date. Every rank must call this."""
        self._collect_into(self.results)

    def logged_settings(self) -> dict[str, Any]:
        run = {"seeds": self.seeds, "dataset": self.data.name}
        return self.algorithm.algorithm_dict() | run | self.extra_settings

    def identity(self, data: BanditDataModule) -> Identity:
        """Return what a checkpoint must have in common with a run on this data to resume it."""
        return checkpoints.identify_run(self.algorithm, self.seeds, _dtype_name(self.dtype), data)

    def _collect_into(self, results: Results) -> None:
        self.agent.posterior.check_finite()
        gather_seeds = partial(self.placement.gather_seeds, trainer=self.trainer)
        results.collect(self.reward_model, gather_seeds)

    # Starting a run

    def configure_callbacks(self) -> list[Callback]:
        """Add the two callbacks that every run needs, unless the Trainer has its own."""
        needed = [PosteriorCallback(), Reporter(every=None, progress_bar=False)]
        return [callback for callback in needed if self._find_callback(type(callback)) is None]

    def configure_optimizers(self) -> Refit:
        return self.reward_model.refit

    def setup(self, stage: str) -> None:
        new_record = RunRecord()
        trainer = self.trainer
        data = self.data
        is_fit = stage == "fit"
        trainer_rules.check_trainer(trainer, is_fit)
        has_custom_rule = bool(self.custom_parts.learning_rule_names())
        trainer_rules.check_share(
            self.share,
            self.algorithm,
            len(self.seeds),
            data.delay,
            trainer.world_size,
            has_custom_rule,
        )
        self.posterior_callback = self._find_callback(PosteriorCallback)
        run_first(trainer, self.posterior_callback, self._find_callback(Reporter))

        placement = Placement.of_rank(trainer, self.seeds, self.share, self.dtype)
        self.to(placement.device)
        if trainer.is_global_zero:
            data.show_notes()
        self.stream = data.open(placement.seeds, placement.device, placement.dtype)
        environment = self.stream.environment
        goes_on = not is_fit or self._was_just_loaded or trainer.global_step > 0
        if self._agent is None or not goes_on:
            self._build(environment.problem, placement, environment.window, self.stream.stop)
            self.results = Results(self.seeds, bool(environment.problem.unit_rewards))
            self.run_record = new_record
            return

        sizes = self.reward_model.network.problem.sizes
        if environment.problem.sizes != sizes:
            raise BanditError(
                f"The network was built for {sizes}, but this data has {environment.problem.sizes}."
            )
        if self._was_moved or placement != self.placement:
            self._move(placement)
        # A new Trainer's callback goes on with the Z that an earlier one built.
        self.posterior_callback.posterior = self._agent.posterior

    def on_fit_start(self) -> None:
        trainer = self.trainer
        trainer_rules.check_optimizers(trainer, self.reward_model.refit, len(self.stream))
        # It warns that it saves the state after the optimiser's step, which is the one we want.
        warnings.filterwarnings("ignore", "Using ModelCheckpoint with manual optimization")

        seeds_to_join = None if self.placement.has_all_seeds else len(self.placement.seeds)
        if self.custom_parts.learning_rule_names() or self.algorithm.class_paths:
            for part in (self.agent.posterior.explorer, self.reward_model.refit):
                checkpoints.check_savable(part, seeds_to_join)

        # A run that goes on has to keep the settings that it began with.
        if self.run_record.identity is None and not self.played:
            self.custom_parts.refuse_replaced_settings(self.algorithm)

        identity = self.identity(self.data)
        checkpoints.check_resumable(checkpoints.progress_of(self), identity, self.data)
        self.run_record.identity = identity
        self._was_just_loaded = False
        self.stream.load_state_dict({"start": self.played})
        if trainer.ckpt_path is not None and self.played:
            set_steps_taken(trainer, math.ceil(self.played / self.stream.delay))

        if not len(self.reward_model.history):
            initial = self.stream.environment.initial_examples()
            if initial is not None:
                self.agent.learn(initial)

    def _find_callback(self, kind: type[Callback]) -> Any:
        matches = [found for found in callbacks_of(self.trainer) if isinstance(found, kind)]
        return matches[0] if matches else None

    def _build(
        self, problem: Problem, placement: Placement, window: int | None, rounds: int
    ) -> Agent:
        """Build the network at w_1 with an empty history, and have the callback build Z.

        Args:
            problem: The data's sizes.
            placement: Which seeds to build, and where.
            window: The size of the training window, if the protocol fixes it.
            rounds: How many examples to make room for.
        """
        seeds = placement.seeds
        custom = self.custom_parts
        network = build_network(
            self.algorithm, problem, seeds, placement.device, placement.dtype, custom.network
        )
        history = History(window or self.algorithm.refit.window, expected=window or rounds)
        self.reward_model = build_reward_model(
            self.algorithm, network, seeds, history, placement.team, custom.refit
        )
        posterior = self.posterior_callback.build(self.reward_model, custom.explorer)
        self._agent = Agent(self.reward_model, posterior)

        self.placement = placement
        self._was_moved = False
        self.protocol_window = window
        self.hparams["dtype"] = _dtype_name(placement.dtype)
        if isinstance(network, ModuleNetwork):
            self.network = network.members[0]
            self.other_seeds = network.members[1:]
        else:
            self.network = network
        return self._agent

    def _apply(self, *arguments: Any, **keywords: Any) -> Self:
        """Note whether `to` or the like gave the weights new memory. That has no public hook.

        Lightning moves a module to the CPU after each run. Back on its GPU, it is in the same place
        as before, but the refit still holds the old memory.
        """
        addresses = [weight.data_ptr() for weight in self.parameters()]
        super()._apply(*arguments, **keywords)
        self._was_moved |= addresses != [weight.data_ptr() for weight in self.parameters()]
        return self

    def _move(self, placement: Placement) -> None:
        """Build the agent again elsewhere. Lightning moves a module, but not Z or the history."""
        assert self._agent is not None
        self.reward_model.network.to(self.device)  # This ties its weights to the moved parameters.
        state = placement.take_own_seeds(self._agent.state_dict(), held=self.placement.seeds)
        columns = state["reward_model"]["history"]["columns"]
        for name, values in columns.items():
            if values.is_floating_point():
                columns[name] = values.to(placement.dtype)
        problem = self.reward_model.network.problem
        rounds = max(len(self.reward_model.history), 1)
        self.run_record.flaw = checkpoints.flaw_of(self)
        self._build(problem, placement, self.protocol_window, rounds).load_state_dict(state)

    # Checkpoints

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.collect()
        checkpoints.add_run(checkpoint, self)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        run = checkpoints.read_run(checkpoint)
        checkpoints.check_parts_given(run, self.custom_parts.names())
        if self._agent is None:
            self._build_without_trainer(checkpoint)
        elif self.trainer.state.fn == "fit":
            # This comes before loading, since other settings would give other shapes.
            checkpoints.check_resumable(run, self.identity(self.data), self.data)

        checkpoints.load_reward_model(checkpoint, self)
        self.results = Results(self.seeds, bool(self.reward_model.network.problem.unit_rewards))
        self.results.append(run["results"])
        self.run_record = RunRecord(run["identity"], run["flaw"], run["seconds"])

    def _build_without_trainer(self, checkpoint: dict[str, Any]) -> None:
        """Do for `load_from_checkpoint` what a Trainer would: build the agent, and load Z."""
        if not self.allow_class_paths:
            checkpoints.check_classes_imported(self.algorithm)
        run: SavedRun = checkpoint["run"]
        placement = Placement(self.seeds, self.seeds, self.device, self.dtype)
        problem = Problem.from_state_dict(run["problem"])
        self._build(problem, placement, run["window"], max(run["rounds"], 1))
        callback = self.posterior_callback
        callback.load_state_dict(checkpoint["callbacks"][callback.state_key])
        self._was_just_loaded = True


def _read_algorithm(
    given: Algorithm | str | Mapping[str, Any] | None, parts: CustomParts
) -> Algorithm:
    if isinstance(given, str):
        given = Algorithm.preset(given)
    elif not isinstance(given, Algorithm):
        given = Algorithm.read(dict(given or {}))
    elif type(given) is Algorithm and not parts.names():
        # A command has checked its own settings, and a user's part may read any.
        given.refuse_unread()
    return given.named_after(*parts.learning_rule_names())


def _read_seeds(seeds: Sequence[int] | int) -> list[int]:
    numbers = list(range(seeds)) if isinstance(seeds, int) else [int(seed) for seed in seeds]
    if not numbers or len(set(numbers)) < len(numbers):
        raise BanditError(f"seeds must be different whole numbers, at least one, but is {numbers}.")
    return numbers


def _read_dtype(dtype: torch.dtype | str) -> torch.dtype:
    name = _dtype_name(dtype)
    if name not in ("float32", "float64"):
        raise BanditError(f"dtype must be float32 or float64, but is {name}.")
    return getattr(torch, name)


def _dtype_name(dtype: torch.dtype | str) -> str:
    return str(dtype).removeprefix("torch.")
