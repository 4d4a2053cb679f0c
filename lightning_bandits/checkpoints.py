"""Writing a run into a checkpoint, reading it back, and checking that it can be resumed.

A checkpoint is one of Lightning's, in which each owner has saved the state of all the seeds:

- `optimizer_states` has the refit, with w_1, Adam's moments and the moving average;
- `callbacks` has the posterior, under `PosteriorCallback`;
- `run` has the rest of the module, as a `SavedRun`.

So a run can go on with any number of ranks.
"""

import io
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypedDict

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from lightning_bandits import migrations
from lightning_bandits.algorithm import Algorithm
from lightning_bandits.core.history import History
from lightning_bandits.datamodules.base import BanditDataModule
from lightning_bandits.errors import BanditError

if TYPE_CHECKING:
    from lightning_bandits.module import BanditModule

INTERRUPTED = "it was saved in the middle of a round. Save at the end of a batch"
WEIGHTS_ONLY = "it was saved with weights_only, which leaves out the history"


class Identity(TypedDict):
    """Everything that decides a run's actions. The number of rounds and of devices does not."""

    data: str
    data_arguments: str | None
    settings: dict[str, Any]


class Progress(TypedDict):
    """Which run a state comes from, and how far that had got."""

    identity: Identity | None
    rounds: int
    flaw: str | None
    """Why the run cannot go on exactly from this state, if it cannot."""


class SavedRun(Progress):
    """The `run` entry of a checkpoint."""

    seconds: float
    problem: dict[str, Any]
    window: int | None
    custom_parts: dict[str, str]
    """The names of the network, explorer or refit that were given as objects."""
    state_dict_is_whole: bool
    """False if Lightning's `state_dict` has only rank 0's seeds. `network` always has all."""
    results: dict[str, Tensor]
    network: list[Tensor]
    history: dict[str, Any]
    scale: dict[str, Any] | None


@dataclass
class RunRecord:
    """What a module keeps about its run, beside the model and the results.

    Args:
        identity: Which run it is, once that has begun.
        flaw: Why it cannot go on exactly, if it cannot.
        earlier_seconds: How long it played before it was resumed.
    """

    identity: Identity | None = None
    flaw: str | None = None
    earlier_seconds: float = 0.0
    start_time: float = field(default_factory=time.perf_counter, init=False)

    @property
    def seconds(self) -> float:
        return self.earlier_seconds + time.perf_counter() - self.start_time


# Writing and reading


def flaw_of(module: "BanditModule") -> str | None:
    """Return why a run could not go on exactly from a module's present state, if it could not."""
    return INTERRUPTED if module.posterior_callback.in_round else module.run_record.flaw


def progress_of(module: "BanditModule") -> Progress:
    """Return which run a module plays, and how far that has got."""
    identity = module.run_record.identity
    return Progress(identity=identity, rounds=module.played, flaw=flaw_of(module))


def add_run(checkpoint: dict[str, Any], module: "BanditModule") -> None:
    """Add all the seeds' reward model and results to a checkpoint. Every rank must call this."""
    model = module.reward_model
    state = model.state_dict()
    progress = progress_of(module)
    results = module.results.columns
    if "optimizer_states" not in checkpoint:
        # With weights_only, Lightning asks no callback. But a loaded module must still explore.
        module.posterior_callback.on_save_checkpoint(module.trainer, module, checkpoint)
        progress["flaw"] = WEIGHTS_ONLY
        state["history"] = History().state_dict()
        results = {}

    state = module.placement.gather_seeds(state, module.trainer, everyone=False)
    checkpoint.update(migrations.header(migrations.CHECKPOINT))
    checkpoint["state_dict"] = module.state_dict()
    checkpoint["optimizer_states"] = [state["refit"]]
    checkpoint["run"] = SavedRun(
        **progress,
        seconds=module.seconds,
        problem=model.network.problem.state_dict(),
        window=module.protocol_window,
        custom_parts=module.custom_parts.names(),
        state_dict_is_whole=module.placement.has_all_seeds,
        results=results,
        network=state["network"],
        history=state["history"],
        scale=state["scale"],
    )


def read_run(checkpoint: dict[str, Any]) -> SavedRun:
    """Bring a checkpoint of any release up to date, in place, and return its `run`."""
    if checkpoint.get("kind") != migrations.CHECKPOINT:
        raise BanditError("This checkpoint holds no Z: it is not from a BanditModule.")
    checkpoint.update(migrations.migrate(checkpoint, "The checkpoint"))
    # The results and the problem belong on the CPU, whatever `map_location` was.
    checkpoint["run"] = apply_to_collection(checkpoint["run"], Tensor, Tensor.cpu)
    return checkpoint["run"]


def load_reward_model(checkpoint: dict[str, Any], module: "BanditModule") -> None:
    """Load this rank's seeds, and leave only those in the keys that Lightning loads next."""
    run: SavedRun = checkpoint["run"]
    state = module.placement.take_own_seeds(
        {
            "network": run["network"],
            "refit": checkpoint["optimizer_states"][0],
            "history": run["history"],
            "scale": run["scale"],
        }
    )
    module.reward_model.load_state_dict(state)

    checkpoint["optimizer_states"] = [state["refit"]]
    checkpoint.setdefault("lr_schedulers", [])
    if not (run["state_dict_is_whole"] and module.placement.has_all_seeds):
        checkpoint["state_dict"] = module.state_dict()
    # The module's `on_fit_start` sets the loop's counters instead.
    checkpoint.pop("loops", None)


# Checks


def identify_run(
    algorithm: Algorithm, seeds: Sequence[int], dtype: str, data: BanditDataModule
) -> Identity:
    """Return the identity of the run that plays this algorithm on this data."""
    are_consecutive = list(seeds) == list(range(seeds[0], seeds[0] + len(seeds)))
    # A message quotes these keys, so they are named as the command's settings are.
    settings = _deciding_settings(algorithm) | {
        "seed": seeds[0],
        "seeds": len(seeds) if are_consecutive else list(seeds),
        "dtype": dtype,
        "delay or data.partition": data.delay,
    }
    return Identity(
        data=data.fingerprint(), data_arguments=data.config_arguments, settings=settings
    )


def check_resumable(
    saved: Progress, wanted: Identity, data: BanditDataModule, name: str = "The checkpoint"
) -> None:
    """Refuse to go on from a state, unless that gives what an undisturbed run would.

    Args:
        saved: Where the state comes from.
        wanted: The run that is to go on from it.
        data: That run's data, whose stream is open.
        name: What messages call the state.
    """
    if saved["flaw"]:
        raise BanditError(f"This run cannot go on exactly: {saved['flaw']}.")
    identity = saved["identity"]
    if identity is None:
        return

    # The arguments are known only where a config built the data module.
    known_arguments = {identity["data_arguments"], wanted["data_arguments"]} - {None}
    if identity["data"] != wanted["data"] or len(known_arguments) > 1:
        raise BanditError(f"{name} is from a run on other data, or with other preprocessing.")
    defaults = _deciding_settings(Algorithm())
    changes = list(_differences(identity["settings"], wanted["settings"], defaults))
    if changes:
        raise BanditError(
            f"{name} is from a run with other settings: {'; '.join(changes)}. "
            "Resume it with its own, which a run's folder has in config.yaml."
        )

    played = saved["rounds"]
    stream = data.stream
    if played > stream.stop:
        raise BanditError(
            f"{name} has already played {played:,} rounds, more than this run's {stream.stop:,}."
        )
    if played < stream.stop and played % stream.delay:
        raise BanditError(
            f"{name} ended inside a group of {stream.delay:,} rounds and has refitted on it, so "
            "extending it would differ from a longer run. Start that run afresh."
        )


def check_parts_given(saved: SavedRun, given: Mapping[str, str]) -> None:
    """Refuse to load a user's network, explorer or refit, unless its code was passed again."""
    for part, name in saved["custom_parts"].items():
        if part not in given:
            raise BanditError(
                f"This checkpoint holds the state of your {part}, {name}, but not its code. "
                f"Pass one again: load_from_checkpoint(path, {part}=...)."
            )


def check_savable(part: Any, seeds_to_join: int | None) -> None:
    """Refuse an explorer or a refit before the first round, if saving its state would fail later.

    Args:
        part: What has the `state_dict`.
        seeds_to_join: This process's number of seeds, if other processes have others.
    """
    name = type(part).__name__
    state = part.state_dict()
    file = io.BytesIO()
    try:
        torch.save(state, file)
        file.seek(0)
        torch.load(file, weights_only=True)
    except Exception as error:
        # Pickling can raise anything.
        raise BanditError(
            f"{name}.state_dict() may hold only tensors, numbers and text, in dicts and lists. "
            "For a module or an optimiser, return its own state_dict(); for an array, a tensor."
        ) from error

    def check_seed_axis(tensor: Tensor) -> None:
        if tensor.dim() and len(tensor) != seeds_to_join:
            raise BanditError(
                f"{name}.state_dict() has a tensor of the shape {tuple(tensor.shape)}, without the "
                "seeds on its first axis, so they cannot be divided among devices. Use one device."
            )

    if seeds_to_join is not None:
        apply_to_collection(state, Tensor, check_seed_axis)


def check_classes_imported(algorithm: Algorithm) -> None:
    """Refuse settings from a checkpoint that would import a module, since that runs its code."""
    for path in algorithm.class_paths:
        if path.rpartition(".")[0] not in sys.modules:
            raise BanditError(
                f"This checkpoint needs the class {path}, and importing it runs code. If you "
                "trust it, import it first, or pass allow_class_paths=True."
            )


def _deciding_settings(algorithm: Algorithm) -> dict[str, Any]:
    settings = algorithm.algorithm_dict()
    del settings["algorithm"]
    return settings


def _differences(
    saved: dict[str, Any], wanted: dict[str, Any], defaults: dict[str, Any]
) -> Iterator[str]:
    """Describe each setting that differs. One that the checkpoint lacks had its default there."""
    for key, value in wanted.items():
        old: Any = saved.get(key, defaults.get(key))
        if isinstance(value, dict) and key != "init_args":
            for change in _differences(old, value, defaults[key]):
                yield f"{key}.{change}"
        elif old != value:
            yield f"{key} was {old}, not {value}"
