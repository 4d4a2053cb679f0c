"""A comparison's results: paired differences and standings, as files and as a W&B run."""

import csv
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import pandas as pd
from scipy import stats

from lightning_bandits.experiments.plan import CompareSettings, slug
from lightning_bandits.experiments.reports import plots, tables
from lightning_bandits.experiments.reports.plots import Curve, Sweep
from lightning_bandits.experiments.reports.run_folder import SUMMARY, read_curve
from lightning_bandits.experiments.reports.tables import Row
from lightning_bandits.experiments.settings import WandbSettings
from lightning_bandits.experiments.tracking import WandbRun
from lightning_bandits.io.files import replacing, write_text
from lightning_bandits.io.text import Authored, for_spreadsheet
from lightning_bandits.results import mean_and_stderr

MARKDOWN = "table.md"
_CELLS_CSV = "table.csv"
_STANDINGS_CSV = "summary.csv"
_DIFFERENCES_TEX = "differences.tex"
_TEXT_COLUMNS = ("dataset", "algorithm", "measure", "tuned", "edge", "published", "error")
_TRIAL_COLUMNS = ("dataset", "algorithm", "cost", "seconds", "chosen")


@dataclass(frozen=True)
class CellResult:
    """What became of one algorithm on one data set.

    Args:
        dataset: The data set's name.
        algorithm: The algorithm's name.
        folder: Its run's folder, unless it failed.
        tuned: The values that tuning chose.
        error: Why it failed, if it did.
        trials: Each point of its grid, with its cost and seconds.
        sweeps: For each tuned setting, the trials in which the others had their chosen values.
        edges: The tuned settings whose value is the lowest or the highest of their grid.
    """

    dataset: str
    algorithm: str
    folder: Path | None = None
    tuned: dict[str, str] = field(default_factory=dict)
    error: str | None = None
    trials: Sequence[Mapping[str, Any]] = ()
    sweeps: dict[str, Sweep] = field(default_factory=dict)
    edges: Sequence[str] = ()


def tabulate(
    settings: CompareSettings, results: list[CellResult]
) -> tuple[list[Row], dict[str, dict[str, Curve]]]:
    """Return the lines of table.csv, and the curves by data set and algorithm."""
    curves: dict[str, dict[str, Curve]] = {}
    for result in results:
        if result.folder:
            curves.setdefault(result.dataset, {})[result.algorithm] = read_curve(result.folder)
    datasets = dict.fromkeys(result.dataset for result in results)
    rows: list[Row] = []
    for dataset in datasets:
        cells = [result for result in results if result.dataset == dataset]
        rows += _dataset_rows(cells, curves.get(dataset, {}), settings)
    return rows, curves


def write_comparison(folder: Path, settings: CompareSettings, results: list[CellResult]) -> None:
    """Write the comparison's tables and plots."""
    rows, curves = tabulate(settings, results)
    overall = standings(rows) if len({result.dataset for result in results}) > 1 else []
    baseline = Authored(settings.baseline or "")

    # What this comparison does not write must not be left over from an earlier one.
    optional = [folder / _STANDINGS_CSV, folder / _DIFFERENCES_TEX]
    for stale in [*optional, *folder.glob("figures/tuning-*")]:
        stale.unlink(missing_ok=True)
    write_text(folder / MARKDOWN, tables.markdown_page(settings, rows, overall))
    write_text(folder / "table.tex", tables.latex_totals(rows, overall, baseline))
    _write_csv(folder / _CELLS_CSV, rows)
    if overall:
        _write_csv(folder / _STANDINGS_CSV, overall)
    if any("difference" in row for row in rows):
        differences = tables.latex_differences(rows, baseline)
        write_text(folder / _DIFFERENCES_TEX, differences)
    _write_plots(folder, results, curves)


def paired(own: Sequence[float], baseline: Sequence[float], measure: str) -> Row:
    """Compare two algorithms' totals seed by seed.

    Returns:
        The mean difference with Student's 95% interval, which is a win or a loss if it leaves out
        zero, and the ratio of the regrets.
    """
    differences = [ours - theirs for ours, theirs in zip(own, baseline, strict=True)]
    difference = mean_and_stderr(differences)
    mean = difference["mean"]
    row: Row = {"difference": mean, "difference_stderr": difference["stderr"]}
    if difference["stderr"] is not None:
        half_width = float(stats.t.ppf(0.975, len(own) - 1)) * difference["stderr"]
        row["difference_low"] = mean - half_width
        row["difference_high"] = mean + half_width
        is_better = mean < 0 if measure == "regret" else mean > 0
        if abs(mean) <= half_width:
            row["verdict"] = "tie"
        else:
            row["verdict"] = "win" if is_better else "loss"
    if measure == "regret" and sum(own) > 0 and sum(baseline) > 0:
        row["ratio"] = sum(own) / sum(baseline)
    return row


def standings(rows: Sequence[Row]) -> list[Row]:
    """Sum each algorithm up, over the data sets that both it and the baseline finished."""
    compared = [row for row in rows if "difference" in row]
    overall = []
    for algorithm in dict.fromkeys(row["algorithm"] for row in compared):
        cells = [row for row in compared if row["algorithm"] == algorithm]
        standing: Row = {"algorithm": algorithm, "datasets": len(cells)}
        verdicts = [row["verdict"] for row in cells if "verdict" in row]
        if verdicts:
            standing["wins"] = verdicts.count("win")
            standing["ties"] = verdicts.count("tie")
            standing["losses"] = verdicts.count("loss")
        ratios = {row["dataset"]: row["ratio"] for row in cells if "ratio" in row}
        if ratios:
            worst = max(ratios, key=ratios.__getitem__)
            standing["geometric_mean"] = geometric_mean(ratios.values())
            standing["ratios"] = len(ratios)
            standing["worst_ratio"] = ratios[worst]
            standing["worst_dataset"] = worst
        overall.append(standing)
    return overall


def _dataset_rows(
    results: list[CellResult], curves: Mapping[str, Curve], settings: CompareSettings
) -> list[Row]:
    """Return the lines of table.csv for one data set's cells."""
    measure = plots.measure_of(curves) if curves else ""
    total_key = "total_regret" if measure == "regret" else "total_reward"
    summaries = {
        result.algorithm: json.loads((result.folder / SUMMARY).read_bytes())
        for result in results
        if result.folder
    }
    rows = []
    for result in results:
        row: Row = {"dataset": result.dataset, "algorithm": result.algorithm, "measure": measure}
        if result.algorithm in summaries:
            summary = summaries[result.algorithm]
            total = summary[total_key]
            row["mean"] = total["mean"]
            row["stderr"] = total["stderr"]
            if settings.baseline in summaries and result.algorithm != settings.baseline:
                baseline_total = summaries[settings.baseline][total_key]
                row |= paired(total["per_seed"], baseline_total["per_seed"], measure)
            row |= _rates(summary)
            if measure == "regret":
                row["exponent"] = curves[result.algorithm].growth_exponent()
            row["rounds"] = summary["rounds"]
            row["seconds"] = summary["seconds"]
        row["tuned"] = ", ".join(f"{name} {value}" for name, value in result.tuned.items())
        row["edge"] = ", ".join(result.edges)
        row["published"] = settings.published.get(result.dataset, {}).get(result.algorithm, "")
        row["error"] = result.error or ""
        rows.append(row)
    return rows


def _rates(summary: dict[str, Any]) -> Row:
    """Return a replay's mean rates. Where rewards are no clicks, it has a mean reward instead."""
    rates = {name: figure["mean"] for name, figure in summary.items() if name.endswith("_rate")}
    if "click_rate" in rates and summary["click_rate"]["low"] is None:
        rates["mean_reward"] = rates.pop("click_rate")
    return rates


def _write_csv(path: Path, rows: list[Row]) -> None:
    def as_text(value: Any) -> Any:
        return for_spreadsheet(value) if isinstance(value, str) else value

    columns = list(dict.fromkeys(key for row in rows for key in row))
    with replacing(path) as scratch, scratch.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, columns)
        writer.writeheader()
        for row in rows:
            writer.writerow({key: as_text(value) for key, value in row.items()})


def _write_plots(
    folder: Path, results: list[CellResult], curves: dict[str, dict[str, Curve]]
) -> None:
    order = list(dict.fromkeys(result.algorithm for result in results))
    style: dict[str, Any] = {"formats": plots.PRINT_FORMATS, "order": order}
    for dataset, own in curves.items():
        plots.plot_curves(folder / f"{slug(dataset)}.png", own, dataset, **style)
        if plots.measure_of(own) == "regret":
            path = folder / f"{slug(dataset)}.sqrt.png"
            plots.plot_curves(path, own, dataset, sqrt_axis=True, **style)
    if curves:
        plots.plot_panels(folder / "figures" / "curves.png", curves, order)

    # The sweeps by setting, then by data set, then by algorithm.
    sweeps: dict[str, dict[str, dict[str, Sweep]]] = {}
    for result in results:
        for setting, sweep in result.sweeps.items():
            by_dataset = sweeps.setdefault(setting, {})
            by_dataset.setdefault(result.dataset, {})[result.algorithm] = sweep
    for setting, by_dataset in sweeps.items():
        measures = dict.fromkeys(plots.measure_of(curves[dataset]) for dataset in by_dataset)
        path = folder / "figures" / f"tuning-{slug(setting)}.png"
        plots.plot_sweeps(path, setting, by_dataset, " or ".join(measures), order)


def log_comparison(
    folder: Path, settings: CompareSettings, results: Sequence[CellResult], mode: str
) -> None:
    """Log the files of `write_comparison`, and the tuning trials, as a W&B run of their own."""
    if mode == "disabled":
        return
    options = WandbSettings.read({"group": settings.name, "tags": [settings.name]} | settings.wandb)
    wandb_run = WandbRun(options, mode, folder, settings.model_dump(mode="json"), "comparison")
    summary = None
    with wandb_run.surviving():
        table = pd.read_csv(folder / _CELLS_CSV, converters=dict.fromkeys(_TEXT_COLUMNS, str))
        wandb_run.log_table("comparison/table", dataframe=table)
        images = sorted(folder.glob("*.png"))
        if images:
            captions = [image.stem for image in images]
            wandb_run.log_image("comparison/plots", list(map(str, images)), caption=captions)
        # Images that share a W&B key must share a size, and these figures do not.
        for figure in sorted(folder.glob("figures/*.png")):
            wandb_run.log_image(f"comparison/{figure.stem}", [str(figure)])
        if any(result.trials for result in results):
            wandb_run.log_table("comparison/tuning", dataframe=_trials_table(results))
        failed = sum(result.error is not None for result in results)
        summary = {"cells": len(results), "failed": failed}
    wandb_run.close(summary)


def _trials_table(results: Sequence[CellResult]) -> pd.DataFrame:
    rows = []
    for result in results:
        for trial in result.trials:
            point = trial["point"]
            is_chosen = all(str(point[key]) == value for key, value in result.tuned.items())
            values = (result.dataset, result.algorithm, trial["cost"], trial["seconds"], is_chosen)
            rows.append(dict(zip(_TRIAL_COLUMNS, values, strict=True)) | point)
    table = pd.DataFrame(rows)

    # A W&B column has one type, so a setting's values are numbers only if all of them are.
    for setting in table.columns.difference(_TRIAL_COLUMNS):
        text = table[setting].map(str, na_action="ignore")
        numbers = pd.to_numeric(text, errors="coerce")
        table[setting] = numbers if numbers.count() == text.count() else text.fillna("")
    return table
