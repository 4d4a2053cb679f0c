import copy
import pickle
from functools import partial

import pytest
import torch
from pytorch_lightning import Callback
from pytorch_lightning.utilities.model_summary import ModelSummary
from torch.testing import assert_close

from lightning_bandits import Algorithm, BanditError, BanditModule, WheelDataModule
from tests.fitting import (
    MODULES,
    ROUNDS,
    SEEDS,
    WINE,
    Counting,
    assert_same_run,
    fit,
    module,
    network,
    trainer,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_summary_counts_every_seeds_parameters():
    weights = (WINE.features.shape[1] + 1) * 100 + 101 * 3
    assert (
        ModelSummary(fit(enable_model_summary=True, max_steps=1)).trainable_parameters
        == 2 * weights
    )


@pytest.mark.parametrize(
    ("key", "value"), [("hidden", [7]), ("embedding", 3), ("class_path", "torch.nn.Linear")]
)
def test_a_setting_that_a_network_object_replaces_is_refused(key, value):
    model = BanditModule(Algorithm(network={key: value}), network=network())
    with pytest.raises(BanditError, match=f"network.{key} would have no effect: your network"):
        fit(model=model)


def test_a_network_object_replaces_that_of_a_preset():
    model = fit(model=BanditModule("plugts-g2", network=network()), max_steps=2)
    assert model.played == 2


def test_testing_and_predicting_play_the_frozen_policy():
    model = fit()
    before, answers = (
        copy.deepcopy(model.agent.state_dict()),
        WINE.environment(SEEDS, "cpu", torch.float32),
    )
    (metrics,), actions = (
        trainer().test(model, WINE, verbose=False),
        torch.cat(trainer().predict(model, WINE), 1),
    )
    assert (
        metrics["test/regret/mean"]
        == answers.respond(0, ROUNDS, actions).regret.sum() / 2
        < ROUNDS / 4
    )
    assert_close(model.agent.state_dict(), before, rtol=0, atol=0)
    with pytest.raises(BanditError, match="built for"):
        trainer().test(model, WheelDataModule(0.9, 0.1, rounds=5))


def test_a_second_fit_is_a_new_run():
    assert_same_run(fit(model=fit(), max_epochs=None), fit())


@pytest.mark.parametrize("name", ["default", "network", "optimizer"])
def test_a_copy_of_an_agent_learns_as_the_original_does(name):
    original, environment = (
        fit(model=MODULES[name](), max_steps=10).agent,
        WINE.environment(SEEDS, "cpu", torch.float32),
    )
    for agent in (twin := copy.deepcopy(original), original):
        for t in range(10, 40):
            action = agent.select(rounds := environment.offer(t, t + 1)).action
            agent.observe(rounds, action, environment.respond(t, t + 1, action))
    assert_close(twin.state_dict(), original.state_dict(), rtol=0, atol=0)
    assert_close(
        [part.detach() for part in twin.reward_model.network.trainable()],
        [p.detach() for p in original.reward_model.network.trainable()],
    )


def test_a_fitted_module_survives_pickling():
    model = fit(max_steps=10)
    assert_same_run(pickle.loads(pickle.dumps(model)), model)


def test_casting_a_module_moves_the_agent_and_leaves_z_whole():
    model = fit(model=module(dtype=torch.float64))
    scores, before = (
        model(WINE.features[:5]),
        copy.deepcopy(model.agent.posterior.explorer.state_dict()),
    )
    assert_close(model.float()(WINE.features[:5]), scores.float())
    assert_close(model.agent.posterior.explorer.state_dict(), before, rtol=0, atol=0)


def test_your_own_network_is_a_submodule_and_is_refitted_in_place():
    model = module(network=(own := network()))
    assert fit(model=model).network is own and not own[0].weight.equal(network()[0].weight)
    assert_close(
        model.state_dict()["network.0.weight"], model.agent.reward_model.network.weights[0][0]
    )


def test_your_own_adam_takes_the_built_in_steps():
    steady, adam = (
        {"refit": {"decay_steps": None}},
        partial(torch.optim.Adam, lr=0.006, betas=(0.9, 0.99)),
    )
    built_in, own = (
        fit(model=module(steady, dtype="float64", **parts)) for parts in ({}, {"optimizer": adam})
    )
    assert_close(
        own.agent.reward_model.ema_network.weights, built_in.agent.reward_model.ema_network.weights
    )
    assert (own.algorithm.algorithm, module(explorer=Counting()).algorithm.algorithm) == (
        "Adam",
        "Counting",
    )


def test_a_rate_that_a_callback_sets_is_used():
    class Halting(Callback):
        def on_train_start(self, trainer, module):
            trainer.optimizers[0].param_groups[0]["lr"] = 0.0

    agent = fit(Halting()).agent
    assert_close(agent.reward_model.network.weights, agent.reward_model.refit.start)
