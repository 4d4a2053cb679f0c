"""The commands for policies and the logs that judge them: fit, evaluate, export and synth-log.

Torch is imported only where a policy is fitted or opened, since nothing else here needs it.
"""

import pkgutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import lightning_bandits
from lightning_bandits.cli.flags import parse
from lightning_bandits.config.class_paths import instantiate, search_working_folder
from lightning_bandits.config.settings import Arguments, Count, Settings, Source, UserPath, Whole
from lightning_bandits.errors import BanditError
from lightning_bandits.evaluation import estimators
from lightning_bandits.evaluation.estimators import (
    ChoicePolicy,
    ColumnPolicy,
    TargetPolicy,
    UniformPolicy,
)
from lightning_bandits.experiments.reports.evaluation import describe, write_report
from lightning_bandits.io.files import claim_folder
from lightning_bandits.io.text import for_terminal
from lightning_bandits.logs.options import LogFormat
from lightning_bandits.logs.synthetic import CANDIDATES, TURNOVER, write_synthetic_log
from lightning_bandits.logs.truth import truth_path
from lightning_bandits.serving.offline import WrappedPolicy, open_source


def fit(argv: list[str]) -> None:
    from lightning_bandits.experiments.fit import FitSettings, run_fit

    result = run_fit(parse(FitSettings, argv, "lightning-bandits fit"))
    if result.evaluation is not None:
        print(f"\n{describe(result.evaluation)}")
    print(f"Results are in {for_terminal(str(result.folder))}")


class ModelSettings(Settings):
    """A user's model, whose code no saved file holds."""

    class_path: str | None = None
    """For a file from PlugTS.save: the model that it wrapped, as package.module.Class."""
    init_args: Arguments = {}
    """Its arguments."""

    def build(self) -> Any:
        """Return the model, or None if none is named."""
        from torch import nn

        if not self.class_path:
            return None
        return instantiate(self.class_path, nn.Module, self.init_args)


class EvaluateSettings(Settings):
    """Estimate what a policy would have earned on a click log, beside the logging policy."""

    log: Source
    """The log: a file, a folder, a glob, or a store's URL such as sqlite:///bandit.db."""
    policy: str = "uniform"
    """uniform; a policy.pt; a file from PlugTS.save; choice:NAME, a column with the item that the
    new policy would show; or column:NAME, one with its chance of showing the logged item."""
    model: ModelSettings = ModelSettings()
    inputs: str | None = None
    """For a file from PlugTS.save: a function, as package.module.function, that rebuilds the
    model's inputs from a logged decision. By default they must be in the log."""
    allow_class_paths: bool = False
    """Import the classes of your own that the policy names. That runs their code."""
    output_dir: UserPath | None = None
    """Where summary.json and estimates.png go. By default, a new folder under runs."""
    data: LogFormat = LogFormat()


def evaluate(argv: list[str]) -> None:
    settings = parse(EvaluateSettings, argv, "lightning-bandits evaluate")
    policy = _policy_to_evaluate(settings)
    extra_columns = [policy.column] if isinstance(policy, ColumnPolicy) else []
    if isinstance(policy, ChoicePolicy):
        extra_columns = [settings.policy]
    log = open_source(settings.log, settings.data, extra_columns)
    log_name = settings.model_dump(mode="json")["log"]
    for note in log.notes:
        print(for_terminal(note))

    # In this order, a refused log leaves no folder, and an unwritable folder costs no long run.
    estimators.check_evaluable(log, policy)
    folder = claim_folder(settings.output_dir, "evaluate")
    evaluation = estimators.evaluate(log, policy)
    write_report(folder, evaluation, log, log_name, settings.policy)
    print(f"\n{describe(evaluation)}\nResults are in {for_terminal(str(folder))}.")


def _policy_to_evaluate(settings: EvaluateSettings) -> TargetPolicy | ColumnPolicy:
    name = settings.policy
    if name == "uniform" or name.startswith(("column:", "choice:")):
        if settings.model.class_path or settings.inputs:
            raise BanditError(
                "--model and --inputs go with a file from PlugTS.save. Name it with --policy."
            )
        kind, _, column = name.partition(":")
        if kind == "uniform":
            return UniformPolicy()
        return ChoicePolicy(column) if kind == "choice" else ColumnPolicy(column)

    path = Path(name)
    model = settings.model.build()
    if not _is_saved_agent(path):
        return lightning_bandits.load_policy(path, settings.allow_class_paths, model)
    rebuild_inputs = _import_function(settings.inputs) if settings.inputs else None
    agent = lightning_bandits.PlugTS.load(path, model, allow_class_paths=settings.allow_class_paths)
    return WrappedPolicy(agent, rebuild_inputs)


def _is_saved_agent(path: Path) -> bool:
    """Return whether a file is from `PlugTS.save`. Otherwise it is a run's policy."""
    from lightning_bandits.io import storage
    from lightning_bandits.migrations import POLICY, WRAPPED_MODEL

    return storage.load(path, POLICY, WRAPPED_MODEL)["kind"] == WRAPPED_MODEL


def _import_function(path: str) -> Callable[..., Any]:
    search_working_folder()
    try:
        function = pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise BanditError(
            f"Cannot import {path!r}, as package.module.function: {error}."
        ) from error
    if not callable(function):
        raise BanditError(f"--inputs must name a function, and {path} is none.")
    return function


class ExportSettings(Settings):
    """Write a policy's mean and deviation as a program that takes any number of candidates."""

    policy: UserPath
    """A run's policy.pt, or a file from PlugTS.save."""
    output: UserPath
    """The file to write: .pt2 for torch.export, or .onnx."""
    model: ModelSettings = ModelSettings()
    allow_class_paths: bool = False
    """Import the classes of your own that a run's policy names, which runs their code."""


def export(argv: list[str]) -> None:
    settings = parse(ExportSettings, argv, "lightning-bandits export")
    path = settings.policy
    if settings.output.resolve() == path.resolve():
        raise BanditError("--output would overwrite the policy itself.")
    if _is_saved_agent(path):
        if not settings.model.class_path:
            raise BanditError(
                f"{path} holds weights but no code. Name its model with --model.class_path."
            )
        agent = lightning_bandits.PlugTS.load(path, settings.model.build(), refit=False)
        agent.export(settings.output)
    else:
        if settings.model.class_path:
            raise BanditError(f"{path} is a run's policy, which takes no --model.class_path.")
        lightning_bandits.load_policy(path, settings.allow_class_paths).export(settings.output)
    print(f"Wrote {for_terminal(str(settings.output))}.")


class SynthLogSettings(Settings):
    """Write a seeded click log in the format of Yahoo! R6B, with its true click rates beside it."""

    output: UserPath = Path("synthetic.log.gz")
    """The file to write. It is gzipped if its name ends in .gz."""
    events: Count = 1_000_000
    """How many events the log has."""
    seed: Whole = 0
    """Sets the users, the items and the clicks."""
    candidates: Count = CANDIDATES
    """About how many items are on offer at a time."""
    turnover: float = TURNOVER
    """About how many items are replaced in 80,000 events."""


def synth_log(argv: list[str]) -> None:
    settings = parse(SynthLogSettings, argv, "lightning-bandits synth-log")
    path = settings.output
    if not path.name or path.is_dir():
        raise BanditError(f"{path} is a folder. Give --output the name of a file.")
    if path.is_file() and path.stat().st_size and not truth_path(path).exists():
        raise BanditError(f"{path} exists, and is not a synthetic log. Choose another --output.")
    rates = write_synthetic_log(
        path, settings.events, settings.seed, settings.candidates, settings.turnover
    )
    print(for_terminal(f"Wrote {settings.events:,} synthetic events to {path}."))
    print(f"True click rates: {rates.random:.2%} at random, {rates.oracle:.2%} for the oracle.")
    print(for_terminal(f"Keep {truth_path(path).name} beside the log: it holds those rates."))
