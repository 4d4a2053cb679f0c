import json
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
from pytorch_lightning import Callback, Trainer
from sklearn.datasets import load_wine
from torch.testing import assert_close

from lightning_bandits import load_policy
from lightning_bandits.algorithm import Algorithm
from lightning_bandits.assembly import build_agent, build_network
from lightning_bandits.datamodules import TableDataModule
from lightning_bandits.module import BanditModule
from lightning_bandits.tables.named import load_named
from tests.devices import RUN_PRESETS

ROOT = Path(__file__).parents[2]


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


def results(folder):
    return pd.read_csv(folder / "results.csv")


@pytest.mark.slow
def test_the_default_run_learns_digits_and_leaves_a_whole_folder(cli):
    cli("train --config plugts.yaml --seeds 2 --wandb.mode disabled")
    folder, told = cli.folder(), summary(cli.folder())
    for name in ("config.yaml", "regret.png", "policy.pt", "checkpoints/last.ckpt"):
        assert (folder / name).stat().st_size > 0
    assert "played once" in cli.err and "1797/1797" in cli.err and "total regret" in cli.out
    assert (told["format"], told["algorithm"], told["rounds"], told["seeds"]) == (
        1,
        "plugts",
        1797,
        2,
    )
    regret = results(folder).groupby("seed").regret.sum()
    expected = {
        "mean": regret.mean(),
        "stderr": pytest.approx(regret.sem()),
        "per_seed": regret.tolist(),
    }
    assert told["total_regret"] == expected
    assert regret.max() < 400  # a random choice has 1,617
    assert told["total_reward"]["mean"] == 1797 - regret.mean()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "callbacks", [[], [Callback()]], ids=["direct hooks", "Lightning's whole loop"]
)
@pytest.mark.parametrize("delay", [1, 7])
def test_lightning_and_the_plain_loop_choose_the_same_actions(delay, callbacks):
    algorithm, seeds = Algorithm(nu=0.1), [4, 5]
    data = TableDataModule(load_named("wine"), rounds=150, delay=delay)
    module = BanditModule(algorithm, seeds)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    Trainer(accelerator="cpu", max_epochs=1, callbacks=list(callbacks), **quiet).fit(
        module, datamodule=data
    )

    environment, actions, regret = data.environment(seeds, "cpu", torch.float32), [], 0
    agent = build_agent(algorithm, build_network(algorithm, environment.problem, seeds), seeds)
    for start in range(0, 150, delay):
        rounds = environment.offer(start, min(start + delay, 150))
        actions.append(agent.select(rounds).action)
        feedback = environment.respond(start, start + len(rounds), actions[-1])
        agent.observe(rounds, actions[-1], feedback)
        regret += feedback.regret.sum(1)
    assert torch.equal(module.results.columns["action"], torch.cat(actions, 1))
    assert_close(module.agent.state_dict(), agent.state_dict(), rtol=0, atol=0)
    assert module.regret.compute().tolist() == regret.tolist()


def test_a_run_repeats_from_its_config_and_never_overwrites_another(cli):
    first = cli.train("--output_dir out --nu 0.5 --seed 3")
    before = (first / "summary.json").read_bytes()
    cli("train --config out/config.yaml --output_dir out")
    assert cli.folder() == Path("out-2") and (first / "summary.json").read_bytes() == before
    assert "out is not empty" in cli.err
    assert results(first).equals(results(cli.folder()))
    assert not results(first).action.equals(results(cli.train("--nu 0.5 --seed 5")).action)


@pytest.mark.slow
def test_a_policy_decides_on_raw_rows_of_your_own_table_without_lightning(cli):
    frame = load_wine(as_frame=True).frame
    frame["kind"] = frame.pop("target").map({0: "=red", 1: "$white$", 2: "None"})
    frame["cellar"] = ["north", "south"] * 89
    frame.loc[::9, "ash"] = None
    frame.to_csv("my wines.csv.gz", index=False)
    folder = cli.train("--data.path 'my wines.csv.gz' --data.target kind --rounds 178")
    policy = load_policy(folder / "policy.pt")
    chosen = [
        policy.arms[arm] for arm in policy.probabilities(frame.drop(columns="kind")).argmax(1)
    ]
    assert (frame.kind == chosen).mean() > 0.9
    check = (
        "import sys, lightning_bandits as b; "
        f"b.load_policy({str(folder.resolve() / 'policy.pt')!r}); "
        "print(*{'pytorch_lightning', 'wandb', 'pandas', 'sklearn'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", check], cwd=ROOT, text=True).strip() == ""


@pytest.mark.slow
@pytest.mark.parametrize("preset", RUN_PRESETS)
def test_every_preset_runs_and_makes_no_tensor_without_a_device(cli, preset):
    """With meta as the default, a tensor that a GPU run would leave behind on the CPU fails."""
    from lightning_bandits.cli.flags import parse
    from lightning_bandits.experiments.data import load_data
    from lightning_bandits.experiments.run import run
    from lightning_bandits.experiments.settings import RunSettings

    small = (
        "--data.events 4000 --data.partition 1100"
        if "replay" in preset
        else "--data.name iris --rounds 6"
    )
    flags = f"--config {preset} --seeds 2 --wandb.mode disabled --trainer.accelerator cpu {small}"
    settings = parse(RunSettings, flags.split(), "train")
    data = load_data(settings)
    with torch.device("meta"):
        outcome = run(settings, data)
    assert outcome.summary["rounds"] == (2900 if "replay" in preset else 6)
    assert load_policy(outcome.folder / "policy.pt").arms == data.policy_inputs()["arms"]


@pytest.mark.slow
@pytest.mark.parametrize("stream", ["linear", "quadratic", "cosine", "wheel"])
def test_synthetic_streams_are_learned(cli, stream):
    nu = 1 if stream == "wheel" else 0.01
    flags = f"--data.name {stream} --rounds 600 --nu {nu}"
    flags += "" if stream == "wheel" else " --data.features 3"
    with torch.device("meta"):
        learned = summary(cli.train(flags))["total_regret"]["mean"]
    assert (
        learned < summary(cli.train(f"{flags} --config uniform.yaml"))["total_regret"]["mean"] * 0.7
    )


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--data.path nowhere.csv", "nowhere.csv"),
        ("--data.path table.csv --data.target clas", "Did you mean 'class'"),
        ("--data.path table.csv --data.target same", "one class"),
        ("--data.name stalog", "Did you mean 'statlog'"),
        ("--config plugst.yaml", "Did you mean 'plugts.yaml'"),
        ("--refit.rat 1", "Did you mean 'refit.rate'"),
        ("--trainer.device 1", "Did you mean 'devices'"),
        ("--lambda 0", "lambda should be greater than 0"),
        ("--nu -1", "nu should be greater than or equal to 0"),
        ("--nu nan", "nu should be a finite number"),
        ("--refit.optimizer sgd --refit.rate 1e6", "diverged"),
        ("--explorer.layers [hiden1]", "Did you mean 'hidden1'"),
        ("--explorer.layers 3", "last 3 of 2 layers"),
        ("--data.name wheel --loss logistic", "rewards between 0 and 1"),
        ("--explorer.layers outptu", "Did you mean 'output'"),
        ("--data.path ~nobody1/x.csv", "x.csv"),
        ("--trainer.limit_train_batches 0", "set --rounds"),
        ("--trainer.precision 16-mixed", "set --dtype"),
        ("--trainer.strategy fsdp", "only ddp"),
        ("--trainer.log_every_n_steps often", "log_every_n_steps"),
        ("--trainer.devices 3", "at least 3 seeds"),
        ("--trainer.devices 2 --share learner", "delaying feedback"),
        ("--network.hidden [1e6,1e6]", "lower --network.hidden"),
        ("--network.hidden [1e5] --explorer.precision full", "--explorer.precision diagonal"),
        ("--output_dir table.csv/run", "Cannot write to the output folder"),
        ("--data.class_path json.JSONDecoder", "not a subclass"),
    ],
)
def test_bad_input_gets_one_message(cli, flags, cause):
    Path("table.csv").write_text("x,same,class\n" + "1,a,u\n2,a,v\n3,a,v\n" * 5)
    assert cause in cli.refusal(cli.train, flags)


@pytest.mark.slow
def test_your_own_data_module_callback_and_explorer(cli, monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    moons = (
        "--data.class_path datamodules.MoonsDataModule --data.init_args.noise 0.05 --rounds 1000"
    )
    assert summary(cli.train(moons))["total_regret"]["mean"] < 60
    budget = "[{class_path: callbacks.RegretBudget, init_args: {budget: 60}}]"
    stopped = results(cli.train(f"{moons} --config uniform.yaml --trainer.callbacks '{budget}'"))
    regret = stopped.groupby("round").regret.mean().cumsum()
    assert regret.iloc[-51] <= 60 < regret.iloc[-1]


def test_gradient_gap_is_the_norm_outside_the_last_layer(cli):
    cli("gradient-gap --data.name iris --widths [16] --rounds 1 --seeds 1")
    algorithm = Algorithm(network={"kind": "blocks", "hidden": [16], "start": "torch"})
    environment = TableDataModule(load_named("iris"), preprocessing="paper").environment(
        [0], "cpu", torch.float32
    )
    network = build_network(algorithm, environment.problem, [0])
    first = [weight.requires_grad_() for weight in network.weights[:2]]
    outputs = network.score(environment.offer(0, 1))[0].flatten()
    gradients = (torch.autograd.grad(output, first, retain_graph=True) for output in outputs)
    expected = max(torch.cat([part.flatten() for part in parts]).norm() for parts in gradients) / 4
    assert cli.out.splitlines()[-2:] == [
        f"| iris, blocks, norm | {expected:.3f} |",
        f"| iris, blocks, squared norm | {4 * expected**2:.3f} |",
    ]


@pytest.mark.parametrize("preset", [name for name in RUN_PRESETS if "replay" not in name])
def test_no_round_reads_a_value_on_the_host(preset):
    """A meta tensor has no values, so whatever would wait for a GPU fails here."""
    from lightning_bandits.config.files import load_config
    from lightning_bandits.environments.table import TableEnvironment
    from lightning_bandits.experiments.settings import RunSettings

    settings = RunSettings.read(
        load_config(preset) | {"refit": load_config(preset).get("refit", {}) | {"steps": 1}}
    )
    environment = TableEnvironment(
        torch.ones(9, 4, device="meta"), torch.ones(9, device="meta").long(), 3, [0, 1]
    )
    agent = build_agent(
        settings, build_network(settings, environment.problem, [0, 1], "meta"), [0, 1]
    )
    rounds = environment.offer(0, 1)
    action = agent.select(rounds).action
    agent.observe(rounds, action, environment.respond(0, 1, action))
    assert action.is_meta and len(agent.reward_model.history) == 1
