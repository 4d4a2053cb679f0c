"""W&B's own client, online, against a stand-in for its server."""

import json
from http import HTTPStatus
from pathlib import Path

import pandas as pd
import pytest
import wandb

from lightning_bandits.experiments import tracking
from tests.wandb_server import KEY, WandbServer

pytestmark = pytest.mark.slow

ONLINE = "--wandb.mode auto --log_every 20"
COMPARE = (
    "compare --algorithms '{A: plugts, B: greedy}' --datasets '{Iris: {data: {name: iris}}}' "
    "--rounds 20 --seeds 2 --jobs 1 --output_dir out"
)


@pytest.fixture
def server(monkeypatch, tmp_path):
    # W&B reads its variables once, until it is torn down.
    wandb.teardown()
    monkeypatch.setattr(tracking, "_unanswered_at", {})
    with WandbServer() as server:
        monkeypatch.setenv("WANDB_BASE_URL", server.url)
        monkeypatch.setenv("WANDB_MODE", "online")
        monkeypatch.setenv("WANDB_API_KEY", KEY)
        monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
        # These would look at the machine, and at any cloud that it is in.
        monkeypatch.setenv("WANDB__DISABLE_STATS", "true")
        monkeypatch.setenv("WANDB__DISABLE_META", "true")
        yield server
        wandb.teardown()
        server.shutdown()


@pytest.fixture
def trial(monkeypatch):
    """The variables that a sweep's agent gives its program."""
    monkeypatch.setenv("WANDB_SWEEP_ID", "grid")
    monkeypatch.setenv("WANDB_RUN_ID", "trial7")
    monkeypatch.setenv("WANDB_PROJECT", "swept")


@pytest.fixture
def unanswering(server, monkeypatch):
    server.failure = HTTPStatus.SERVICE_UNAVAILABLE
    monkeypatch.setattr(tracking, "_TIMEOUT_SECONDS", 2)


def rounds(run):
    return [row["round"] for row in run.history]


def test_a_run_sends_its_config_curves_summary_and_policy(server, cli):
    folder = cli.train(f"{ONLINE} --wandb.policy")
    summary = json.loads((folder / "summary.json").read_text())
    (run,) = server.runs.values()
    assert (run.facts["project"], run.facts["groupName"]) == ("lightning-bandits", "plugts on wine")
    assert (run.config["algorithm"], run.config["dataset"]) == ("plugts", "wine")
    assert rounds(run) == [20, 40, 60]
    assert run.history[-1]["regret/mean"] == summary["total_regret"]["mean"]
    assert run.summary["total_regret"] == summary["total_regret"]
    assert run.exit_code == 0

    (artifact,) = server.artifacts
    assert artifact["artifactCollectionName"] == "policy-plugts-on-wine" and artifact["committed"]
    assert server.files["artifact-0/policy.pt"] == (folder / "policy.pt").read_bytes()


def test_a_run_that_goes_on_in_its_folder_continues_and_sends_no_round_twice(server, cli):
    cli.train(f"{ONLINE} --output_dir run --rounds 20")
    checkpoint = Path("run/checkpoints/last.ckpt")
    early = checkpoint.read_bytes()
    resume = f"{ONLINE} --ckpt_path {checkpoint} --output_dir"
    cli.train(f"{resume} run --rounds 40")
    # As after a kill, the checkpoint is now behind what W&B has.
    checkpoint.write_bytes(early)
    cli.train(f"{resume} run --rounds 60")
    cli.train(f"{resume} branch --rounds 80")
    assert [rounds(run) for run in server.runs.values()] == [[20, 40, 60], [80]]


def test_a_comparison_sends_its_cells_table_and_plots(server, cli, caplog):
    cli(COMPARE)
    runs = list(server.runs.values())
    assert [run.facts["jobType"] for run in runs] == ["cell", "cell", "comparison"]
    summary = runs[-1].summary
    table = json.loads(server.files[f"{runs[-1].id}/{summary['comparison/table']['path']}"])
    sent = pd.DataFrame(table["data"], columns=table["columns"])
    assert sent["mean"].tolist() == pd.read_csv("out/table.csv")["mean"].tolist()
    for key in ("comparison/plots", "comparison/curves"):
        plots = [server.files[f"{runs[-1].id}/{name}"] for name in summary[key]["filenames"]]
        assert plots and all(plot.startswith(b"\x89PNG") for plot in plots)
    assert "sizes do not match" not in caplog.text


def test_a_trial_joins_its_sweep(trial, server, cli):
    cli.train(f"{ONLINE} --wandb.project other --nu=0.25")
    run = server.runs["trial7"]
    assert [run.facts[name] for name in ("sweep", "project", "jobType")] == [
        "grid",
        "swept",
        "sweep",
    ]
    assert run.config["nu"] == 0.25 and "regret/mean" in run.summary


def test_a_trial_records_offline_under_its_own_id(trial, unanswering, cli):
    folder = cli.train(ONLINE)
    assert "cannot be reached" in cli.err and "W&B failed" not in cli.err
    assert len(list(folder.glob("wandb/offline-run-*/run-trial7.wandb"))) == 1


def test_a_refused_key_is_named(server, cli):
    server.failure = HTTPStatus.UNAUTHORIZED
    folder = cli.train(ONLINE)
    assert "refused the run" in cli.err and "wandb login --relogin" in cli.err
    assert "cannot be reached" not in cli.err
    assert len(list(folder.glob("wandb/offline-run-*"))) == 1


def test_a_comparison_waits_for_a_silent_server_once(server, unanswering, cli):
    cli(COMPARE)
    assert len(server.asked_to_start) == cli.err.count("cannot be reached") == 1
    assert len(list(Path("out").rglob("offline-run-*"))) == 3
