"""The commands that play runs or show them: train, compare, gradient-gap and dashboard.

Each imports Lightning only once it has its settings, so `--help` or a mistake is answered at once.
"""

import shlex
import sys
from pathlib import Path

from lightning_bandits.cli.flags import flag_keys, parse
from lightning_bandits.config.settings import Count, Settings
from lightning_bandits.errors import BanditError
from lightning_bandits.experiments.plan import CompareSettings
from lightning_bandits.experiments.settings import RunSettings
from lightning_bandits.io.slurm import requeuing
from lightning_bandits.io.text import for_markdown, for_terminal


@requeuing()
def train(argv: list[str]) -> None:
    settings = parse(RunSettings, argv, "lightning-bandits train", default_config="plugts.yaml")
    # A run that goes on has to keep the settings that it began with.
    if settings.ckpt_path is None:
        settings.refuse_unread(flag_keys(argv))
    from lightning_bandits.experiments.reports.run_folder import CHECKPOINT, CONFIG, describe
    from lightning_bandits.experiments.run import run

    outcome = run(settings)
    if outcome is None:
        return
    folder = outcome.folder
    if outcome.signal and not outcome.finished:
        flags = ["--config", str(folder / CONFIG), "--ckpt_path", str(folder / CHECKPOINT)]
        print(f"Stopped after round {outcome.summary['rounds']:,}. To resume:", file=sys.stderr)
        print(f"  {shlex.join([*_train_as_started(), *flags])}", file=sys.stderr)
        sys.exit(128 + outcome.signal)
    for line in describe(outcome.summary).split("\n"):
        print(for_terminal(line))
    print(for_terminal(f"Results are in {folder}"))


def _train_as_started() -> list[str]:
    """Return the words that start `train` in the way that this process was started."""
    program = Path(sys.argv[0]).name
    if program == "train.py":
        return [sys.executable, sys.argv[0]]
    if program == "__main__.py":
        return [sys.executable, "-m", "lightning_bandits", "train"]
    return [sys.argv[0], "train"]


@requeuing()
def compare(argv: list[str]) -> None:
    settings = parse(CompareSettings, argv, "lightning-bandits compare")
    from lightning_bandits.experiments import comparison
    from lightning_bandits.experiments.reports.comparison import MARKDOWN
    from lightning_bandits.experiments.workers import Stopped

    try:
        finished = comparison.compare(settings)
    except Stopped as stop:
        again = "again without --force" if settings.force else "again"
        print(f"Stopped. Run the same command {again} to go on.", file=sys.stderr)
        sys.exit(128 + stop.signal)
    if finished is None:
        return
    folder, results = finished
    print((folder / MARKDOWN).read_text(encoding="utf-8"))
    print(for_terminal(f"Tables and plots are in {folder}"))
    failed = sum(result.error is not None for result in results)
    if failed:
        raise BanditError(
            f"{failed} of {len(results)} cells failed. Running it again retries only those."
        )


class GapSettings(RunSettings):
    """Play a run at each width, and print g(m) in two forms, as rows of the paper's Table 3."""

    widths: list[Count] = [100, 400, 900, 1600, 2500]
    """Every hidden layer gets each of these in turn."""


def gradient_gap(argv: list[str]) -> None:
    prog = "lightning-bandits gradient-gap"
    settings = parse(GapSettings, argv, prog, default_config="paper/table3.yaml")
    settings.refuse_unread(flag_keys(argv))
    from lightning_bandits.experiments.data import load_data
    from lightning_bandits.experiments.gradient_gap import measure_gap
    from lightning_bandits.results import mean_and_stderr

    data = load_data(settings)
    cells_by_form: dict[str, list[str]] = {}
    for width in settings.widths:
        tree = settings.model_dump(exclude={"widths"})
        tree["network"]["hidden"] = [width] * len(settings.network.hidden)
        for form, per_seed in measure_gap(RunSettings.read(tree), data).items():
            gap = mean_and_stderr(per_seed)
            error = "" if gap["stderr"] is None else f" ± {gap['stderr']:.3f}"
            cells_by_form.setdefault(form, []).append(f"{gap['mean']:.3f}{error}")
    title = f"g(m), {data.stream.stop:,} rounds, {settings.seeds} seeds"
    print(f"| {title} | {' | '.join(map(str, settings.widths))} |")
    print("|---" * (len(settings.widths) + 1) + "|")
    for form, cells in cells_by_form.items():
        name = f"{for_markdown(data.name)}, {settings.network.kind}, {form}"
        print(f"| {name} | {' | '.join(cells)} |")


class DashboardSettings(Settings):
    """Build the W&B dashboard: regret curves with bands, a run each, and a table of results."""

    entity: str
    """Your W&B user or team."""
    project: str | None = None
    """By default the one that runs log to."""
    datasets: list[str] = []
    """Show only these data sets, as in [statlog]. By default, all."""
    save: bool = False
    """Save it to W&B, which needs a login. Without this it is only built and described."""


def dashboard(argv: list[str]) -> None:
    settings = parse(DashboardSettings, argv, "lightning-bandits dashboard")
    from lightning_bandits.experiments.reports.dashboard import build_dashboard
    from lightning_bandits.experiments.tracking import DEFAULT_PROJECT, logged_in, user_settings

    # This comes first, since it also keeps W&B from reporting errors to its makers.
    users_project = user_settings().project
    project = settings.project or users_project or DEFAULT_PROJECT
    workspace = build_dashboard(settings.entity, project, settings.datasets)
    for section in workspace.sections:
        print(f"{section.name}: {len(section.panels)} panels")
    if not settings.save:
        print("Nothing was sent. Add --save to put it in W&B.")
        return
    if not logged_in():
        raise BanditError("--save needs a login: run `wandb login`, or set WANDB_API_KEY.")
    try:
        print(workspace.save().url)
    except Exception as error:
        raise BanditError(f"W&B did not save the dashboard: {error}") from error
