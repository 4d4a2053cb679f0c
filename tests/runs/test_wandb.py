import json
import subprocess
import sys

import pytest
import wandb
import yaml

from lightning_bandits.cli.flags import parse
from lightning_bandits.config.files import PRESETS
from lightning_bandits.errors import BanditError
from lightning_bandits.experiments.reports.dashboard import build_dashboard
from lightning_bandits.experiments.settings import RunSettings
from lightning_bandits.experiments.tracking import resolve_mode

KEYS = "round,regret/mean,regret/low,regret/high,reward/mean,posterior/std,refit/loss,speed/rounds_per_second"


def read_back(folder, keys):
    (file,) = folder.glob("wandb/offline-run-*/*.wandb")
    command = [sys.executable, "-m", "wandb", "leet", "history", file, "--keys", keys]
    return json.loads(subprocess.check_output(command))["rows"]


def test_the_offline_run_matches_the_summary(cli):
    folder = cli.train("--wandb.mode offline --rounds 130 --log_every 50")
    summary = json.loads((folder / "summary.json").read_text())
    rows = read_back(folder, f"{KEYS},arm_share/0,arm_share/1,arm_share/2")
    assert [row["round"] for row in rows] == [50, 100, 130]
    last, regret = rows[-1], summary["total_regret"]
    assert (last["regret/mean"], last["reward/mean"]) == (regret["mean"], summary["total_reward"]["mean"])
    assert last["regret/high"] - last["regret/low"] == pytest.approx(2 * regret["stderr"])
    assert sum(last[f"arm_share/{arm}"] for arm in range(3)) == pytest.approx(1)
    assert all(last[key] > 0 for key in KEYS.split(","))


@pytest.mark.parametrize("broken", ["init", "log", "finish"])
def test_a_run_outlives_wandb(cli, monkeypatch, broken):
    def fail(*arguments, **options):
        raise ConnectionError("the service went away")

    expected = (cli.train() / "results.csv").read_text()
    monkeypatch.setattr(wandb if broken == "init" else wandb.Run, broken, fail)
    folder = cli.train("--wandb.mode offline --log_every 10")
    assert cli.err.count("W&B failed") == 1
    assert (folder / "results.csv").read_text() == expected and (folder / "summary.json").exists()


def test_auto_is_online_only_with_a_login(monkeypatch, tmp_path):
    for name in ("WANDB_MODE", "WANDB_API_KEY", "WANDB_BASE_URL", "WANDB_IDENTITY_TOKEN_FILE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    assert resolve_mode("auto") == "offline"
    with pytest.raises(BanditError, match="wandb login"):
        resolve_mode("online")
    (tmp_path / "netrc").write_text("machine api.wandb.ai login user password made-up\n")
    assert resolve_mode("auto") == "online"
    monkeypatch.setenv("WANDB_MODE", "offline")
    assert resolve_mode("auto") == "offline"


def test_the_sweep_makes_a_valid_command_over_the_papers_grid():
    sweep = yaml.safe_load((PRESETS / "paper/sweep.yaml").read_text())
    flags = [word for word in sweep["command"] if word.startswith("--")]
    settings = parse(
        RunSettings,
        flags + [f"--{key}={grid['values'][-1]}" for key, grid in sweep["parameters"].items()],
        "",
    )
    assert (settings.lam, settings.nu, settings.network.kind) == (0.01, 1e-5, "blocks")
    assert sweep["metric"]["name"] in KEYS.split(",")


def test_the_dashboard_plots_what_is_logged(cli):
    workspace = build_dashboard("team", "project", ["statlog"])
    plotted = {key for section in workspace.sections for panel in section.panels for key in getattr(panel, "y", [])}
    assert {"regret/mean", "regret/low", "regret/high"} <= plotted <= {*KEYS.split(","), "reward/low", "reward/high"}
    assert "statlog" in workspace._to_model().spec.model_dump_json()
    cli("dashboard --entity team")
    assert "Nothing was sent" in cli.out
