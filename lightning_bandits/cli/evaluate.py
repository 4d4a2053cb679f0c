"""`lightning-bandits evaluate`: the value of a policy on a click log."""

from pathlib import Path

from lightning_bandits.cli.flags import parse
from lightning_bandits.config.settings import Settings
from lightning_bandits.evaluation.estimators import check_evaluable, evaluate
from lightning_bandits.evaluation.policies import ColumnPolicy, TargetPolicy, UniformPolicy
from lightning_bandits.experiments.reports.evaluation import describe, write_report
from lightning_bandits.io.files import claim_folder
from lightning_bandits.io.text import for_terminal
from lightning_bandits.logs.open import open_log
from lightning_bandits.logs.options import LogFormat


class EvaluateSettings(Settings):
    """Estimate what a policy would have earned on a click log, and compare it with the logging policy."""

    log: str
    """The log: a file, a folder or a glob."""
    policy: str = "uniform"
    """A policy file; uniform; or column:NAME, a column with the new policy's chance of showing the logged item."""
    allow_class_paths: bool = False
    """Import the classes of your own that the policy names. That runs their code."""
    output_dir: Path | None = None
    """Where summary.json and estimates.png go. By default, a new folder under runs."""
    data: LogFormat = LogFormat()


def main(argv: list[str]) -> None:
    settings = parse(EvaluateSettings, argv, "lightning-bandits evaluate")
    policy = _load(settings.policy, settings.allow_class_paths)
    log = open_log(settings.log, settings.data, [policy.column] if isinstance(policy, ColumnPolicy) else [])
    for note in log.notes:
        print(for_terminal(note))
    # In this order, a refused log leaves no folder, and an unwritable folder costs no long run.
    check_evaluable(log, policy)
    folder = claim_folder(settings.output_dir, "evaluate")
    evaluation = evaluate(log, policy)
    write_report(folder, evaluation, log, settings.log, settings.policy)
    print(f"\n{describe(evaluation)}\nResults are in {for_terminal(str(folder))}.")


def _load(policy: str, allow_class_paths: bool) -> TargetPolicy | ColumnPolicy:
    if policy.startswith("column:"):
        return ColumnPolicy(policy.removeprefix("column:"))
    if policy == "uniform":
        return UniformPolicy()
    from lightning_bandits.serving.policy import load_policy  # It brings torch, which nothing else here needs.

    return load_policy(Path(policy), allow_class_paths)
