"""Every kernel against the torch path in float64. Other tests hold that path to autograd."""

import copy
from collections import Counter

import pytest
import torch
from torch.testing import assert_close

from lightning_bandits.algorithm import Algorithm
from lightning_bandits.assembly import build_agent, build_network
from lightning_bandits.core.contracts import Kernel
from lightning_bandits.core.history import History
from lightning_bandits.core.randomness import Randomness
from lightning_bandits.core.types import Examples, Feedback, Problem, Rounds, Team
from lightning_bandits.errors import BanditError
from lightning_bandits.kernels import replay, threads

pytestmark = pytest.mark.slow  # on a machine that has yet to compile them

SEEDS, ITEMS, ARMS, WINDOW, EVENTS = (3, 4), 11, 5, 333, 1101  # no size is a whole number of tiles
ROUND, NO_Z, REPLAY = (
    {"choose", "steps", "update"},
    {"choose", "steps"},
    {"choose", "gradients", "head_sums"},
)
FORMS = [{"precision": form} for form in ("full", "diagonal", "counts", "scalar")] + [
    {"rule": "ucb"}
]
NEURALTS, DROPOUT = {"layers": "all", "precision": "diagonal"}, {"rule": "dropout", "dropout": 0.3}
CLICK_NETWORKS = {
    "heads": ({"hidden": [7, 5], "embedding": 3, "item_heads": True}, 13, 0),
    "features": ({"hidden": [4, 33], "embedding": 9, "item_heads": True}, 16, 2),
    "plain": ({"hidden": [4, 6], "embedding": 1}, 1, 1),
    "shallow": ({"hidden": [6], "embedding": 2, "item_heads": True}, 3, 0),
}
TABLE_NETWORKS = {
    "table": ({"hidden": [37]}, 6, 0),
    "blocks": ({"hidden": [37], "kind": "blocks"}, 6, 0),
    "alike": ({"hidden": [70], "kind": "blocks", "start": "torch"}, 9, 0),
    "pixels": ({"hidden": [131]}, 141, 0),
}
NARROW_BLOCKS = {"hidden": [9], "kind": "blocks"}
FULL = {"batches": "full", "steps": 3}
CASES = [
    *[
        ("table", {"explorer": rule}, ROUND)
        for rule in [*FORMS, NEURALTS, {"timing": "before"}, {"discount": 0.9}]
    ],
    *[
        ("table", {"explorer": rule}, NO_Z)
        for rule in [{"rule": "greedy"}, {"rule": "epsilon", "epsilon": 0.3}, DROPOUT]
    ],
    *[("table", change, ROUND) for change in [{"loss": "logistic"}, {"nu": 0}, {"nu": 1e-3}]],
    *[
        ("table", {"refit": refit}, ROUND)
        for refit in [
            {"steps": 2, "average": None, "window": 9},
            {"optimizer": "sgd", "anchor": "zero"},
            {"batches": "pass", "batch_size": 20, "restart": True},
            FULL,
        ]
    ],
    ("table", {"explorer": {"rule": "squarecb"}}, {"steps"}),
    ("blocks", {"refit": FULL | {"optimizer": "sgd", "average": None}}, {"steps"}),
    ("blocks", {"refit": FULL | {"window": 50}, "loss": "logistic"}, {"steps"}),
    ("blocks", {"refit": FULL | {"window": 150}, "explorer": DROPOUT}, {"steps"}),
    ("blocks", {"refit": FULL, "explorer": DROPOUT, "network": NARROW_BLOCKS}, {"steps"}),
    *[
        ("alike", {"refit": FULL | {"optimizer": "sgd", "rate": rate}} | change, {"steps"})
        for rate in (0.02, 0.3)
        for change in ({}, {"explorer": DROPOUT})
    ],
    *[
        (name, {"explorer": rule}, REPLAY - {"head_sums"} if name == "plain" else REPLAY)
        for name in CLICK_NETWORKS
        for rule in [*FORMS, {"rule": "greedy"}]
    ],
    *[
        ("heads", {"refit": refit}, REPLAY)
        for refit in [FULL, {"batches": "sample", "batch_size": 9}, {"average": None}]
    ],
    ("heads", {"loss": "squared"}, REPLAY),
    ("heads", {"explorer": {"layers": 2}}, REPLAY - {"choose"}),
    *[("heads", {"explorer": NEURALTS | {"layers": last}}, REPLAY) for last in (2, 3, 4, 5)],
    *[(name, {"explorer": NEURALTS}, REPLAY) for name in ("features", "shallow")],
    ("plain", {"explorer": NEURALTS}, REPLAY - {"head_sums"}),
    *[(name, {"explorer": DROPOUT}, REPLAY - {"gradients"}) for name in ("heads", "features")],
    ("plain", {"explorer": DROPOUT}, {"choose"}),
    ("table", {"explorer": DROPOUT, "network": {"hidden": [9]}}, NO_Z),
    *[("pixels", {"refit": {"batch_size": rows}}, ROUND) for rows in (1, 64, 150)],
    ("pixels", {"explorer": DROPOUT}, NO_Z),
]


@pytest.fixture(autouse=True)
def small_batches_reach_the_kernels(monkeypatch):
    monkeypatch.setattr(replay, "FEWEST_EVENTS", 100)


def watch(kernel):
    """Count the methods that did not decline."""
    served = Counter()

    def counted(name, method):
        def call(*given):
            result = method(*given)
            served.update([name] * bool(result))
            return result

        return call

    for name in ("choose", "update", "steps", "gradients", "head_sums"):
        setattr(kernel, name, counted(name, getattr(kernel, name)))
    return served


def make(name, **changes):
    """An agent with its kernel, one in the same state without, and a source of rounds."""
    random, is_log = Randomness(SEEDS, "test"), name in CLICK_NETWORKS
    network, width, features = (CLICK_NETWORKS | TABLE_NETWORKS)[name]
    settings = {"nu": 0.7, "lam": 0.6, "network": network} | changes
    if is_log:
        refit = {
            "batches": "pass",
            "batch_size": 150,
            "newton_steps": 2 * ("item_heads" in network),
        }
        settings = {"loss": "logistic"} | settings | {"refit": refit | changes.get("refit", {})}
    settings = Algorithm(**settings)
    catalogue = random.normal(ITEMS, features + 1)[0, :, :features] if is_log else None
    network = build_network(
        settings, Problem(ARMS, width, item_features=catalogue), SEEDS, dtype=torch.float64
    )
    for weight in network.weights if is_log else ():  # a table starts with every arm tied
        weight += 0.4 * random.normal(*weight.shape[1:])
    agents = [
        build_agent(
            settings,
            copy.deepcopy(network),
            SEEDS,
            History(WINDOW) if is_log else None,
            kernel=kernel,
        )
        for kernel in (None, Kernel())
    ]

    def offer(count=EVENTS):
        """A log's pools last for 200 events, and then for one. They may offer an item twice."""
        pool = torch.arange(count).where(
            torch.arange(count) > 800, torch.arange(count) // (200 if is_log else 1)
        )
        arms, mask = (random.uniform(count, ARMS) * ITEMS).long(), random.chance(0.7, count, ARMS)
        mask[:, :, 2] = True
        context = random.normal(count, width).double()
        if name == "alike":
            # Most units are then on in all of a tile's rows or off in all, and some switch.
            context = 0.3 + context / 50
        if name == "pixels":
            # From never dark to always dark, and dark is zero in every other column.
            context = (context - torch.linspace(-4, 4, width)).relu() / 4 - 0.3 * (
                torch.arange(width) % 2
            )
        return Rounds(context, None, arms[:, pool] if is_log else None, mask[:, pool])

    if is_log:
        first = Examples(
            offer(WINDOW).played(torch.full((len(SEEDS), WINDOW), 2)), random.uniform(WINDOW)
        )
        for agent in agents:
            agent.learn(first)
    return *agents, offer


def choose_alike(compiled, general, rounds):
    ours, theirs = compiled.select(rounds), general.select(rounds)
    assert torch.equal(ours.action, theirs.action)
    assert (
        (theirs.std is None or theirs.std.isnan().all())
        if ours.std is None
        else ours.std.allclose(theirs.std, equal_nan=True)
    )
    return ours.action


def play(compiled, general, offer):
    random, is_log, actions = (
        Randomness(SEEDS, "rewards"),
        compiled.reward_model.network.problem.is_replay,
        [],
    )
    for turn, count in enumerate([EVENTS] * 3 if is_log else [1] * 40 + [4, 110, 1, 1]):
        rounds = offer(count)
        rounds.mask = None if turn % 2 else rounds.mask
        actions.append(choose_alike(compiled, general, rounds))
        feedback = Feedback(
            random.uniform(count).round(), kept=random.chance(0.2, count) if is_log else None
        )
        for agent in (compiled, general):
            agent.observe(rounds, actions[-1], feedback)
    choose_alike(compiled, general, offer())
    assert len(torch.cat(actions, 1).unique()) > 1
    assert_close(compiled.state_dict(), general.state_dict())
    assert_close(
        compiled.reward_model.refit.latest_loss(), general.reward_model.refit.latest_loss()
    )


@pytest.mark.parametrize(
    ("name", "changes", "expected"), CASES, ids=lambda value: str(value) * (type(value) is not set)
)
def test_a_kernel_chooses_and_learns_as_torch_does(name, changes, expected):
    compiled, general, offer = make(name, **changes)
    served = watch(compiled.reward_model.kernel)
    play(compiled, general, offer)
    assert set(served) == expected


@pytest.mark.parametrize(
    ("name", "changes"), [("pixels", {"refit": {"batch_size": 70}}), ("blocks", {"refit": FULL})]
)
def test_threads_change_no_bit(name, changes, monkeypatch):
    states, used = [], []
    threads._pool_size()  # starting the pool would make the pretended number torch's own
    monkeypatch.setattr(threads, "WORK_PER_THREAD", 1)
    monkeypatch.setattr(
        threads.FreeCores, "limit", lambda self, wanted, now: wanted
    )  # however busy the machine
    monkeypatch.setattr(
        threads, "_pool_size", lambda real=threads._pool_size: used.append(count) or real()
    )
    for count in (1, 2):
        monkeypatch.setattr(torch, "get_num_threads", lambda count=count: count)
        agents = make(name, **changes)
        play(*agents)
        states.append(agents[0].state_dict())
    assert set(used) == {2}
    assert_close(*states, rtol=0, atol=0)


def test_events_with_nothing_on_offer():
    compiled, general, offer = make("heads")
    rounds = offer()
    rounds.mask[:, 64:300] = False
    assert torch.equal(compiled.select(rounds).action, general.select(rounds).action)


@pytest.mark.parametrize("name", ["table", "heads"])
def test_a_teams_member_does_the_same_share(name, monkeypatch):
    monkeypatch.setattr(Team, "all_reduce", lambda *_: None)
    compiled, general, offer = make(name)
    compiled.reward_model.team = general.reward_model.team = Team(1, 2)
    play(compiled, general, offer)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize(
    ("name", "place"), [*[("heads", at) for at in (0, 2, 3, 5, -1)], ("table", 0), ("table", 2)]
)
def test_a_diverged_weight_is_reported(name, place, value):
    compiled, _, offer = make(name)
    compiled.reward_model.ema_network.weights[place].fill_(value)
    with pytest.raises(BanditError, match="diverged"):
        compiled.select(offer())


@pytest.mark.parametrize(
    "rows", [slice(0, 200), slice(-1, None)], ids=["a shared pool", "a pool of its own"]
)
def test_an_unknown_item_or_a_narrow_context_is_an_error_and_no_stray_read(rows):
    compiled, _, offer = make("heads")
    rounds = offer()
    with pytest.raises(RuntimeError):
        compiled.select(Rounds(rounds.context[..., 1:], arms=rounds.arms))
    rounds.arms[:, rows] = 10**9
    with pytest.raises(IndexError):
        compiled.select(rounds)
    with pytest.raises(IndexError):
        compiled.learn(
            Examples(
                rounds[rows].played(rounds.arms[:, rows, 0] * 0), rounds.context[:, rows, 0] * 0
            )
        )


def test_an_unknown_arm_or_a_narrow_row_is_an_error_and_no_stray_read():
    compiled, _, offer = make("table")
    rounds = offer(1)
    with pytest.raises(RuntimeError):
        compiled.select(Rounds(rounds.context[..., 1:]))
    examples = Examples(rounds.played(torch.full((2, 1), ARMS)), rounds.context[..., 0])
    for learn in (compiled.learn, compiled.posterior.after_refit):
        with pytest.raises(IndexError):
            learn(examples)
