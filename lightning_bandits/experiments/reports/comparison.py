"""A comparison's tables and plots."""

import csv
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lightning_bandits.experiments.comparison_settings import CompareSettings, slug
from lightning_bandits.experiments.reports.curves import growth_exponent, plot_curves
from lightning_bandits.experiments.reports.run_folder import SUMMARY, plus_minus, read_curve
from lightning_bandits.io.files import replacing, write_text
from lightning_bandits.io.text import for_markdown, for_spreadsheet
from lightning_bandits.training.results import spread

MARKDOWN, CSV = "table.md", "table.csv"


@dataclass(frozen=True)
class CellResult:
    dataset: str
    algorithm: str
    folder: Path | None = None
    tuned: dict[str, str] = field(default_factory=dict)
    error: str | None = None


def write_comparison(folder: Path, settings: CompareSettings, results: list[CellResult]) -> None:
    rows, lines = [], [f"# {for_markdown(settings.name)}"]
    for dataset in dict.fromkeys(result.dataset for result in results):
        own = list(_rows([result for result in results if result.dataset == dataset], settings, folder))
        rows += own
        lines += ["", f"## {for_markdown(dataset)}", "", *_markdown(own, settings.baseline)]
    lines += ["", f"Figures are the mean ± one standard error over {settings.seeds} paired seeds."]
    write_text(folder / MARKDOWN, "\n".join([*lines, for_markdown(settings.note)]).rstrip() + "\n")
    with replacing(folder / CSV) as scratch, scratch.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(dict.fromkeys(key for row in rows for key in row)))
        writer.writeheader()
        for row in rows:
            writer.writerow({key: for_spreadsheet(v) if isinstance(v, str) else v for key, v in row.items()})


def _rows(results: list[CellResult], settings: CompareSettings, folder: Path) -> Iterator[dict[str, Any]]:
    """One data set's rows. Its plots are drawn on the way."""
    folders = {result.algorithm: result.folder for result in results if result.folder}
    summaries = {name: json.loads((path / SUMMARY).read_bytes()) for name, path in folders.items()}
    curves, measure, dataset = {}, "", results[0].dataset
    for name, path in folders.items():
        measure, rounds, totals = read_curve(path)
        curves[name] = rounds, totals
    if curves:
        plot_curves(folder / f"{slug(dataset)}.png", curves, measure, dataset)
    if measure == "regret":
        plot_curves(folder / f"{slug(dataset)}.sqrt.png", curves, measure, dataset, root=True)
    key = "total_regret" if measure == "regret" else "total_reward"
    for result in results:
        row: dict[str, Any] = {"dataset": dataset, "algorithm": result.algorithm, "measure": measure}
        if summary := summaries.get(result.algorithm):
            total = summary[key]
            row |= {"mean": total["mean"], "stderr": total["stderr"]}
            if settings.baseline in summaries and result.algorithm != settings.baseline:
                pairs = zip(total["per_seed"], summaries[settings.baseline][key]["per_seed"], strict=True)
                difference = spread([own - other for own, other in pairs])
                row |= {"difference": difference["mean"], "difference_stderr": difference["stderr"]}
            row |= {name: figure["mean"] for name, figure in summary.items() if name.endswith("_rate")}
            if "click_rate" in row and summary["click_rate"]["low"] is None:
                row["mean_reward"] = row.pop("click_rate")
            if measure == "regret":
                row["exponent"] = growth_exponent(curves[result.algorithm])
            row |= {"rounds": summary["rounds"], "seconds": summary["seconds"]}
        yield row | {
            "tuned": ", ".join(f"{name} {value}" for name, value in result.tuned.items()),
            "published": settings.published.get(dataset, {}).get(result.algorithm, ""),
            "error": result.error or "",
        }


def _markdown(rows: list[dict[str, Any]], baseline: str | None) -> list[str]:
    def cells(row: dict[str, Any]) -> dict[str, str]:
        difference = {"mean": row.get("difference"), "stderr": row.get("difference_stderr")}
        return {
            "Algorithm": row["algorithm"],
            f"Total {row['measure']}".strip(): f"failed: {row['error']}" if row["error"] else plus_minus(row),
            f"Difference from {baseline}": plus_minus(difference, "+,.1f") if "difference" in row else "",
            "Click rate": f"{row['click_rate']:.2%}" if "click_rate" in row else "",
            "True rate": f"{row['expected_rate']:.2%}" if "expected_rate" in row else "",
            "Seconds": f"{row['seconds']:.1f}" if "seconds" in row else "",
            "Tuned": row["tuned"],
            "Published": row["published"],
        }

    table = [cells(row) for row in rows]
    names = [name for name in table[0] if any(row[name] for row in table)]
    grid = [
        [for_markdown(text) for text in line] for line in (names, *([row[name] for name in names] for row in table))
    ]
    widths = [max(map(len, column)) for column in zip(*grid, strict=True)]
    grid.insert(1, ["-" * width for width in widths])
    lines = [f"| {' | '.join(map(str.ljust, line, widths))} |" for line in grid]
    if known := next((row for row in rows if "oracle_rate" in row), None):
        rates = f"{known['random_rate']:.2%} at random and {known['oracle_rate']:.2%} for the oracle"
        lines += ["", f"This log is synthetic. Its true click rate is {rates}."]
    return lines
