"""The W&B dashboard, as code. Building it needs no connection; saving it does."""

from typing import Any

from lightning_bandits.errors import BanditError


def build_dashboard(entity: str, project: str, datasets: list[str]) -> Any:
    """A workspace with a results table, and curves grouped by algorithm and data set."""
    try:
        import wandb_workspaces.reports.v2 as panels
        import wandb_workspaces.workspaces as workspaces
    except ImportError as error:
        raise BanditError('The dashboard needs an extra: pip install ".[dashboard]" in the checkout.') from error

    def curve(title: str, name: str, band: bool = False) -> Any:
        keys: list[Any] = [f"{name}/{part}" for part in ("mean", "low", "high")] if band else [name]
        return panels.LinePlot(title=title, x="round", y=keys, title_x="round")

    def section(name: str, *content: Any) -> Any:
        return workspaces.Section(name=name, panels=list(content), is_open=True)

    totals = [panels.BarPlot(title=f"Total {name}", metrics=[f"total_{name}.mean"]) for name in ("regret", "reward")]
    diagnostics = {
        "Posterior deviation": "posterior/std",
        "Refit loss": "refit/loss",
        "Speed": "speed/rounds_per_second",
    }
    columns = ["config:algorithm.value", "config:dataset.value"]
    columns += [
        f"summary:{key}" for key in ("total_regret.mean", "total_regret.stderr", "total_reward.mean", "seconds")
    ]
    return workspaces.Workspace(
        entity=entity,
        project=project,
        name=", ".join(datasets) or "All data sets",
        sections=[
            section(
                "Regret and reward, with one standard error",
                curve("Regret", "regret", True),
                curve("Reward", "reward", True),
            ),
            section("Results", *totals, panels.RunComparer(diff_only="split")),
            section("Diagnostics", *(curve(title, key) for title, key in diagnostics.items())),
        ],
        runset_settings=workspaces.RunsetSettings(
            filters=f"Config('dataset') in {datasets!r}" if datasets else "",
            groupby=[workspaces.Config("dataset"), workspaces.Config("algorithm")],
            pinned_columns=columns,
        ),
    )
