"""What commit 0022533 promised: its manual's programs, its stored files and its actions.

The fixtures are frozen. When one of these tests fails, mend the code and never them.
"""

import json
import runpy
import shlex
import shutil
import sys
from importlib import import_module
from pathlib import Path

import pytest
import torch

from lightning_bandits import BanditError, BanditModule, PlugTS
from lightning_bandits.logs.open import open_log

FIXTURES = Path(__file__).parents[1] / "fixtures"
FILES = FIXTURES / "0022533"
EXPECTED = json.loads((FILES / "expected.json").read_text())
RECORD = runpy.run_path(str(FILES / "record.py"))

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def beside_the_stored_files(tmp_path, monkeypatch):
    shutil.copytree(FILES / "stored", tmp_path / "stored")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


def run_program(path, **given):
    scope = {"__name__": "released", **given}
    exec(compile(path.read_text(encoding="utf-8"), path.name, "exec"), scope)
    return scope


@pytest.mark.parametrize(
    "line", (FILES / "names.txt").read_text().splitlines(), ids=lambda line: line.split()[0]
)
def test_the_names_that_the_manual_showed_are_where_they_were(line):
    path, *names = line.split()
    module = import_module(path)
    assert [name for name in names if not hasattr(module, name)] == []


class ByUser(torch.nn.Linear):
    def forward(self, user, item):
        return super().forward(user)


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(FILES.glob("programs/*")), ids=lambda path: path.stem)
def test_a_pages_snippets_run(path):
    candidates = {"user": torch.eye(3), "item": torch.arange(3)}
    run_program(path, model=ByUser(3, 1), candidates=candidates)


@pytest.mark.slow
def test_the_click_model_example_runs(tmp_path):
    clicks = run_program(FILES / "examples/click_model.txt")["main"](tmp_path, seeds=2)
    assert sum(clicks["PlugTS"]) > sum(clicks["The model alone"])


def test_the_http_example_serves(tmp_path, monkeypatch):
    monkeypatch.setenv("STORE", f"sqlite:///{tmp_path / 'bandit.db'}")
    client = run_program(FILES / "examples/serve_http.txt")["app"].test_client()
    decision = client.post("/select", json={"user": 3, "items": [4, 8, 15]}).json
    assert client.post("/observe", json={"id": decision["id"], "reward": 1}).json["counted"]
    assert client.get("/stats").json["observed"] == 1


@pytest.mark.slow
def test_the_example_callback_stops_a_run_on_the_example_data(cli):
    shutil.copy(FILES / "examples/moons.txt", "released_moons.py")
    shutil.copy(FILES / "examples/regret_budget.txt", "released_budget.py")
    budget = "[{class_path: released_budget.RegretBudget, init_args: {budget: 1}}]"
    cli(
        "train --data.class_path released_moons.MoonsDataModule --wandb.mode disabled",
        *("--trainer.callbacks", budget),
    )
    assert json.loads((cli.folder() / "summary.json").read_text())["rounds"] == 50


@pytest.mark.parametrize("line", (FILES / "commands.txt").read_text().splitlines())
def test_a_command_parses(line, parses):
    Path("mine.yaml").write_text("nu: 1")
    assert parses(shlex.split(line, comments=True))


@pytest.mark.slow
@pytest.mark.parametrize("name", RECORD["PLAYED"])
def test_a_preset_plays_the_same_actions(name):
    assert RECORD["play_run"](RECORD["PLAYED"][name]) == EXPECTED[f"played {name}"]


@pytest.mark.slow
@pytest.mark.parametrize("name", RECORD["RUNS"])
def test_a_run_folder_goes_on_as_the_undisturbed_run_did(name):
    files = f"--config stored/{name}/config.yaml --ckpt_path stored/{name}/checkpoints/last.ckpt"
    played = RECORD["play_run"](f"{files} --rounds {RECORD['length'](name)}")
    assert played == EXPECTED[f"run {name}"]


@pytest.mark.parametrize("name", RECORD["RUNS"])
def test_a_run_folders_checkpoint_loads_as_a_module(name):
    path = f"stored/{name}/checkpoints/last.ckpt"
    module = BanditModule.load_from_checkpoint(path)
    summary = json.loads(Path(f"stored/{name}/summary.json").read_text())
    assert module.reward.compute().tolist() == pytest.approx(summary["total_reward"]["per_seed"])


@pytest.mark.parametrize("name", RECORD["RUNS"])
def test_a_policy_chooses_as_it_did(name):
    # The recorded probabilities are numerical integrals, as ours are. Each is off by about 2e-5.
    assert RECORD["play_policy"](name) == pytest.approx(EXPECTED[f"policy {name}"], abs=4e-5)


@pytest.mark.parametrize("name", [*RECORD["CHECKPOINTS"], "weights-only"])
def test_a_checkpoint_of_lightnings_loads(name):
    module = BanditModule.load_from_checkpoint(f"stored/{name}.ckpt", **RECORD["own_parts"](name))
    assert RECORD["play_module"](module) == pytest.approx(EXPECTED[f"loaded {name}"])


@pytest.mark.parametrize("way", ["ckpt_path", "load_from_checkpoint"])
@pytest.mark.parametrize("name", RECORD["CHECKPOINTS"])
def test_a_checkpoint_of_lightnings_goes_on_as_the_undisturbed_run_did(name, way):
    path = f"stored/{name}.ckpt"
    if way == "ckpt_path":
        module = RECORD["fit"](RECORD["new_module"](name), 60, ckpt_path=path)
    else:
        loaded = BanditModule.load_from_checkpoint(path, **RECORD["own_parts"](name))
        module = RECORD["fit"](loaded, 60)
    assert RECORD["play_module"](module) == pytest.approx(EXPECTED[f"resumed {name}"])


def test_a_checkpoint_of_weights_only_is_still_refused_for_resuming():
    with pytest.raises(BanditError, match="weights_only"):
        RECORD["fit"](RECORD["new_module"]("plain"), 60, ckpt_path="stored/weights-only.ckpt")


@pytest.mark.parametrize("name", RECORD["AGENTS"])
def test_a_saved_agent_opens_whole_with_its_pending_decisions(name):
    describe = runpy.run_path(str(FILES / "record_agents.py"))["describe"]
    opened = json.loads((FILES / "opened.json").read_text())[name]
    agent = PlugTS.load(f"stored/{name}.pt", RECORD["Ranker"]())
    assert describe(agent) == pytest.approx(opened, abs=1e-6)
    agent.save("again.pt")
    agent = PlugTS.load("again.pt", RECORD["Ranker"]())
    assert describe(agent) == pytest.approx(opened, abs=1e-6)

    pending = [f"d{step}" for step in (0, *range(1, 47, 4), 47, 48, 49)]
    assert agent.pending == len(pending) and all(agent.observe_batch(pending, [1] * len(pending)))
    played = RECORD["play_agent"](agent, range(100, 101))
    assert played[-3] == 1 and describe(agent)[:12] != pytest.approx(opened[:12], abs=1e-5)


@pytest.mark.parametrize("name", ["refits", "gradients"])
def test_with_the_old_defaults_a_saved_agent_that_refits_goes_on_as_it_did(name):
    """Items' effects are learned in another way now, and with them those of slates' positions."""
    path = f"stored/{name}.pt"
    agent = PlugTS.load(path, RECORD["Ranker"](), default_reward=None)
    agent._worker.random.bit_generator.state = torch.load(path)["random"]
    played = RECORD["play_agent"](agent, range(50, 100))
    assert played == pytest.approx(EXPECTED[f"agent {name}"], abs=0.01)


def test_a_decision_log_reads():
    path = Path("stored/decisions.jsonl")
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    rewards = [line["reward"] for line in sorted(lines, key=lambda line: line["time"])]
    assert open_log(path).read(0, len(lines)).click.tolist() == rewards
