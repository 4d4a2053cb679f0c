"""An off-policy evaluation as a table, a plot and `summary.json`."""

from dataclasses import asdict
from pathlib import Path

from matplotlib.figure import Figure

from lightning_bandits.evaluation.estimators import Evaluation
from lightning_bandits.evaluation.intervals import Interval
from lightning_bandits.evaluation.verdict import doubts, verdict
from lightning_bandits.io.files import replacing, write_json
from lightning_bandits.io.text import for_plot
from lightning_bandits.logs.log import ClickLog

FORMAT = 1
_NAMES = {"ips": "IPS", "snips": "Self-normalised IPS", "dm": "Direct method", "dr": "Doubly robust"}
_VERDICTS = {
    "better": "By the doubly robust estimate, the policy is better than the logging policy.",
    "worse": "By the doubly robust estimate, the policy is worse than the logging policy.",
    "unclear": "By the doubly robust estimate, the policy cannot be told from the logging policy.",
    "unsupported": "This log cannot support a verdict.",
}


def describe(evaluation: Evaluation) -> str:
    rows = [("", _measure(evaluation), "95% interval", "Minus logging", "95% interval")]
    rows += [
        (title, *_cells(evaluation.estimates[name], ""), *_cells(evaluation.differences[name], "+"))
        for name, title in _NAMES.items()
    ]
    rows.append(("Logging policy", *_cells(evaluation.logging_policy, ""), "", ""))
    if evaluation.true_value is not None:
        rows.append(("True value (synthetic log)", f"{evaluation.true_value:#.4g}", "", "", ""))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = ["   ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    weights = (
        f"Events: {evaluation.events:,}. Effective sample size: {evaluation.effective_sample_size:,.1f}."
        f" Largest weight: {evaluation.largest_weight:,.4g}. Mean weight: {evaluation.mean_weight.value:.3g}."
    )
    return "\n".join([*table, "", weights, " ".join([_VERDICTS[verdict(evaluation)], *doubts(evaluation)])])


def _measure(evaluation: Evaluation) -> str:
    return "Click rate" if evaluation.clicks else "Mean reward"


def _cells(interval: Interval, sign: str) -> tuple[str, str]:
    # Rounding turns what floating point leaves of an exact 0 back into 0.
    value, low, high = (round(number, 12) + 0.0 for number in asdict(interval).values())
    return f"{value:{sign}#.4g}", f"{low:{sign}#.4g} to {high:{sign}#.4g}"


def write_report(folder: Path, evaluation: Evaluation, log: ClickLog, log_name: str, policy: str) -> None:
    summary = {"format": FORMAT, "log": log_name, "log_fingerprint": log.fingerprint, "policy": policy}
    findings = {"verdict": verdict(evaluation), "doubts": doubts(evaluation), "notes": log.notes}
    write_json(folder / "summary.json", summary | asdict(evaluation) | findings)
    with replacing(folder / "estimates.png") as scratch:
        plot(evaluation, f"{Path(policy).name} on {Path(log_name).name}").savefig(scratch, dpi=150)


def plot(evaluation: Evaluation, title: str) -> Figure:
    figure = Figure(figsize=(8, 3.6), layout="constrained")
    axes, logged = figure.subplots(), evaluation.logging_policy
    axes.axvspan(logged.low, logged.high, color="0.9", linewidth=0)
    axes.axvline(logged.value, color="0.4", label="Logging policy")
    if evaluation.true_value is not None:
        axes.axvline(evaluation.true_value, color="C1", linestyle="--", label="True value (synthetic log)")
    for row, name in enumerate(_NAMES):
        estimate = evaluation.estimates[name]
        axes.plot([estimate.low, estimate.high], [row, row], color="C0", linewidth=2)
        axes.plot(estimate.value, row, "o", color="C0", label=None if row else "Evaluated policy")
    axes.set_yticks(range(len(_NAMES)), list(_NAMES.values()))
    axes.set(ylim=(len(_NAMES) - 0.5, -0.5), xlabel=f"{_measure(evaluation)}, with 95% intervals")
    axes.set_title(_VERDICTS[verdict(evaluation)], fontsize="medium")
    axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(for_plot(title[:90]))
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    return figure
