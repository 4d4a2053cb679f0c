"""The kernels against the general code, which the other tests hold to autograd and to Algorithm 5."""

import copy
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
from torch.testing import assert_close

from lightning_bandits.algorithm import Algorithm
from lightning_bandits.assembly import build_agent, build_network
from lightning_bandits.core.agent import Agent
from lightning_bandits.core.history import History
from lightning_bandits.core.randomness import Randomness
from lightning_bandits.core.refit.gradient import GradientRefit
from lightning_bandits.core.team import Team
from lightning_bandits.core.types import Examples, Feedback, Problem, Rounds
from lightning_bandits.errors import BanditError
from lightning_bandits.kernels.replay import choosing, learning, model

SEEDS, ITEMS, ARMS, WINDOW, ROUNDS = (3, 4), 11, 5, 333, 1101  # no size is a whole number of tiles
NETWORKS = {
    "heads": ({"hidden": [7, 5], "embedding": 3, "item_heads": True}, 13, 0),
    "features": ({"hidden": [4, 3], "embedding": 9, "item_heads": True}, 16, 2),
    "plain": ({"hidden": [4, 6], "embedding": 1}, 1, 1),
    "shallow": ({"hidden": [6], "embedding": 2, "item_heads": True}, 3, 0),
}
RULES = [{"precision": form} for form in ("full", "diagonal", "counts", "scalar")] + [
    {"rule": "ucb"},
    {"rule": "greedy"},
]


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    """Lets small batches through to the kernels, and names those that ran."""
    monkeypatch.setattr(model, "FEWEST_ROWS", 100)
    names = set()
    for module, name in ((choosing, "choose"), (learning, "add_gradient"), (learning, "fill_head_sums")):
        kernel = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *given, name=name, kernel=kernel: names.add(name) or kernel(*given))
    return names


def make(name="heads", explorer=None, loss="logistic", **refit):
    """A compiled agent, a general one in the same state, and a source of rounds."""
    (network, width, features), random = NETWORKS[name], Randomness(SEEDS, "test")
    refit = {"batches": "pass", "batch_size": 150, "newton_steps": 2 * ("item_heads" in network)} | refit
    settings = Algorithm(loss=loss, nu=0.7, network=network, explorer=explorer or {}, refit=refit)
    problem = Problem(ARMS, width, item_features=random.normal(ITEMS, features + 1)[0, :, :features])
    network = build_network(settings, problem, SEEDS, dtype=torch.float64)
    for weight in network.weights:
        weight += 0.4 * random.normal(*weight.shape[1:])
    compiled = build_agent(settings, network, SEEDS, History(WINDOW))
    network, explorer = copy.deepcopy((network, compiled.explorer))
    refit = GradientRefit(network, compiled.refit.loss, settings.lam, settings.refit, SEEDS)
    general = Agent(network, explorer, refit, History(WINDOW), SEEDS)

    def offer(count=ROUNDS):
        """Pools that last for 200 events, and then a new one for every event."""
        pool = torch.arange(count).where(torch.arange(count) > 800, torch.arange(count) // 200)
        arms, mask = (random.uniform(count, ARMS) * ITEMS).long(), random.chance(0.7, count, ARMS)
        mask[:, :, 2] = True
        return Rounds(random.normal(count, width).double(), arms=arms[:, pool], mask=mask[:, pool])

    first = Examples(offer(WINDOW).played(torch.full((len(SEEDS), WINDOW), 2)), random.uniform(WINDOW))
    for agent in (compiled, general):
        agent.fit(first)
        agent.update_posterior(first)
    return compiled, general, offer


def assert_same_choices(compiled, general, rounds):
    ours, theirs = compiled.select(rounds), general.select(rounds)
    assert torch.equal(ours.action, theirs.action) and len(ours.action.unique()) > 1
    assert theirs.std.isnan().all() if ours.std is None else ours.std.allclose(theirs.std)
    return ours.action


def play(compiled, general, offer):
    random = Randomness(SEEDS, "clicks")
    for _ in range(3):
        rounds = offer()
        action = assert_same_choices(compiled, general, rounds)
        feedback = Feedback(random.uniform(ROUNDS).round(), kept=random.chance(0.2, ROUNDS))
        for agent in (compiled, general):
            agent.observe(rounds, action, feedback)
    assert_close(compiled.state_dict(), general.state_dict())
    assert_close(compiled.refit.latest_loss(), general.refit.latest_loss())


@pytest.mark.parametrize("explorer", RULES, ids=str)
@pytest.mark.parametrize("name", NETWORKS)
def test_every_rule_chooses_and_learns_as_the_general_agent_does(calls, name, explorer):
    """Items that are offered twice score alike, so Greedy and UCB also have ties to break."""
    play(*make(name, explorer))
    assert calls == {"choose", "add_gradient"} | (set() if name == "plain" else {"fill_head_sums"})


@pytest.mark.parametrize(
    "changes",
    [{"loss": "squared"}, {"batches": "full", "steps": 3}, {"batches": "sample", "batch_size": 9}, {"average": None}],
    ids=str,
)
def test_every_refit_learns_as_the_general_one_does(changes):
    play(*make(**changes))


def test_other_feature_maps_share_the_refit_only(calls):
    play(*make(explorer={"layers": 2}))
    assert calls == {"add_gradient", "fill_head_sums"}


def test_rounds_without_a_mask_and_events_with_nothing_on_offer():
    compiled, general, offer = make()
    rounds = offer()
    rounds.mask[:, 64:300] = False
    assert torch.equal(compiled.select(rounds).action, general.select(rounds).action)
    rounds.mask = None
    assert_same_choices(compiled, general, rounds)


def test_a_teams_member_does_the_same_share(monkeypatch):
    monkeypatch.setattr(Team, "all_reduce", lambda *_: None)
    compiled, general, offer = make()
    compiled.team = general.team = Team(1, 2)
    play(compiled, general, offer)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("place", [0, 2, 3, 5, -1])
def test_a_diverged_weight_is_reported(place, value):
    compiled, _, offer = make()
    compiled.acting.weights[place].fill_(value)
    with pytest.raises(BanditError, match="diverged"):
        compiled.select(offer())


@pytest.mark.parametrize("rows", [slice(0, 200), slice(-1, None)], ids=["a shared pool", "a pool of its own"])
def test_an_unknown_item_or_a_narrow_context_is_an_error_and_no_stray_read(rows):
    compiled, _, offer = make()
    rounds = offer()
    with pytest.raises(RuntimeError):
        compiled.select(Rounds(rounds.context[..., 1:], arms=rounds.arms))
    rounds.arms[:, rows] = 10**9
    with pytest.raises(IndexError):
        compiled.select(rounds)
    with pytest.raises(IndexError):
        compiled.fit(Examples(rounds[rows].played(rounds.arms[:, rows, 0] * 0), rounds.context[:, rows, 0]))


def test_a_run_is_the_same_without_the_kernels(cli, calls, monkeypatch):
    """In float32, where only a near tie may go the other way."""
    compiled = pd.read_csv(cli.replay() / "results.csv")
    assert len(calls) == 3
    monkeypatch.setattr(model, "FEWEST_ROWS", 10**9)
    general = pd.read_csv(cli.replay() / "results.csv")
    assert compiled.expected_rate.tolist() == pytest.approx(general.expected_rate.tolist(), rel=2e-3)


def test_kernels_are_kept_for_the_next_process_and_rebuilt_if_damaged(tmp_path, monkeypatch):
    script = """
import numpy as np
from lightning_bandits.kernels.replay.learning import fill_head_sums
sums = np.zeros((1, 1, 2))
fill_head_sums(np.zeros((1, 1)), np.array([[1.0], [0.0], [1.0]]), np.array([0, 1]), True, sums)
print(sums.ravel().tolist(), len(fill_head_sums.stats.cache_hits))
"""
    monkeypatch.setenv("LIGHTNING_BANDITS_CACHE", str(tmp_path))
    monkeypatch.delenv("NUMBA_CACHE_DIR")

    def cache_hits():
        output = subprocess.check_output([sys.executable, "-c", script], cwd=Path(__file__).parents[2], text=True)
        assert output.startswith("[0.25, -0.5] ")
        return int(output.split()[-1])

    assert cache_hits() == 0
    (index,) = tmp_path.glob("kernels/*/*/*.nbi")
    index.write_bytes(b"")
    assert [cache_hits(), cache_hits()] == [0, 1]
