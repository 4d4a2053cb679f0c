"""Workers that share a store, here in one process."""

import copy
import runpy
import shutil
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
import torch
from torch import nn

from lightning_bandits import BanditError, PlugTS, StoreError
from lightning_bandits.serving.store import read_store
from lightning_bandits.serving.stores.tables import METADATA
from tests.serving.helpers import ITEMS, REFITS, Scorer, catalogue, execute, log

pytestmark = pytest.mark.usefixtures("short_pages")


def agree(rows, *agents):
    for agent in agents[1:]:
        torch.testing.assert_close(
            agent.posterior(rows), agents[0].posterior(rows), rtol=1e-4, atol=1e-5
        )


def chosen(rows, decision):
    return {name: values[[decision.action]] for name, values in rows.items()}


@pytest.mark.slow
@pytest.mark.parametrize("options", [ITEMS, REFITS])
def test_any_worker_takes_any_reward_once_and_all_learn_what_one_would(
    worker, make_model, offer, options
):
    workers, alone = (
        [worker(seed=seed, nu=1.0, **options) for seed in range(3)],
        PlugTS(make_model(), nu=1.0, **options),
    )
    for agent in (*workers, alone):
        agent.warm_start(offer(99, 20))
    for agent in (workers[1], alone):
        agent.learn(offer(98), [0, 1] * 3)
    for step in range(20):
        slate = workers[step % 2].select_slate(offer(step), 2)
        for place, decision in enumerate(slate, 1):
            assert decision.stored and workers[step // 2 % 2].observe(decision.id, step % 3 == 0)
            assert not workers[step % 2].observe(decision.id, 0.5)
            alone.learn(chosen(offer(step), decision), [step % 3 == 0], positions=[place])
    assert [agent.sync() for agent in workers] == [2, 0, 41]
    agree(offer(50), alone, *workers, worker(nu=1.0, **options))
    assert workers[2].stats()["mean_reward"] == 0.35 and workers[2].pending == 0
    with pytest.raises(StoreError, match=r"no decision with the id 5.*send the reward again"):
        workers[0].observe(5, 1)


def test_workers_draw_independently_and_catch_up_by_themselves(worker, offer):
    first, second = worker(**ITEMS), worker(sync_every=0, **ITEMS)
    made = [
        agent.select_batch([offer(0) | {"user": torch.zeros(6, 3)}] * 40)
        for agent in (first, second)
    ]
    assert [one.action for one in made[0]] != [one.action for one in made[1]]
    first.observe(made[0][0].id, 1)
    agree(offer(0), first, second)


@pytest.mark.parametrize("default", [None, 0.0])
def test_an_expiry_counts_once(worker, offer, url, default):
    workers = [worker(default_reward=default, **ITEMS) for _ in range(3)]
    made = [workers[0].select(offer(step)) for step in range(30)]
    assert workers[0].observe(made[10].id, 1) and workers[2].pending == 29
    with ThreadPoolExecutor(3) as pool:
        assert sum(pool.map(PlugTS.expire, workers)) == 29
    for agent in workers:
        agent.sync()
    agree(offer(50), *workers)
    assert sum(line["expired"] for line in read_store(url)) == (0 if default is None else 29)
    assert (workers[0].stats()["expired"], workers[0].stats()["observed"]) == (29, 1)


@pytest.mark.parametrize("options", [ITEMS, REFITS])
def test_after_pruning_a_new_or_idle_worker_starts_from_the_snapshot(worker, offer, url, options):
    busy, idle = worker(**options), worker(**options)
    busy.warm_start(offer(99, 20))
    *made, waiting = (busy.select(offer(step), id=step) for step in range(20))
    for decision in made:
        busy.observe(decision.id, decision.action % 2)
    before = busy.stats()
    assert busy.prune(older_than=3600) == 0 and busy.prune(older_than=0) == 19
    assert busy.stats() == before and not busy.observe(0, 1)
    with pytest.raises(BanditError, match="belongs to an earlier decision"):
        idle.select(offer(0), id=0)
    busy.observe(waiting.id, 1)
    new = worker(**options)
    new.warm_start(offer(99, 20))
    idle.sync()
    agree(offer(50), busy, idle, new)
    assert [line["id"] for line in read_store(url)] == [waiting.id]


def test_workers_agree_through_corrections_and_retractions(worker, offer, wait):
    first, second = worker(**ITEMS), worker(**ITEMS)
    made = []
    for step in range(40):
        made.append(first.select(offer(step)))
        wait(1)
        if step % 3 == 0:
            first.observe(made[-1].id, 0.5)
    assert second.observe(made[1].id, 1) and second.observe(made[3].id, 0.5, "like")
    first.sync()
    second.sync()
    agree(offer(50), first, second, worker(**ITEMS))
    first.snapshot()
    assert second.retract(made[6].id) and not first.retract(made[6].id)
    agree(offer(50), first, second, worker(**ITEMS))


@pytest.mark.parametrize("has_snapshot", [False, True])
def test_every_worker_unlearns_a_reward_that_has_left_the_history(url, has_snapshot):
    first, second = (PlugTS(store=url, loss="squared", max_history=20) for _ in range(2))
    items = [{"id": "a"}, {"id": "b"}]
    first.observe(first.select(items[:1], id="bad").id, 9)
    first.learn(items * 20, [1, 2, 2, 1] * 10)
    second.sync()
    if has_snapshot:
        second.snapshot()
    first.retract("bad")
    second.sync()
    assert second.item_stats()["a"]["reward"] == 1.5
    agree(items, first, second, PlugTS(store=url, loss="squared", max_history=20))


def test_a_retracted_decision_is_in_no_table(url):
    agent = PlugTS(store=url)
    for name in ("ada", "zebedee", "bob"):
        agent.observe(agent.select([{"id": "a"}], context={"user": name}, id=name[0]).id, 1)
    agent.prune(3600)
    agent.retract("z")
    held = [repr(row) for name in METADATA.tables for row in execute(url, f"SELECT * FROM {name}")]
    assert "zebedee" not in "".join(held) and "bob" in "".join(held)


def test_the_store_owns_the_settings_that_decide_its_contents(worker, offer, wait):
    patient = worker(expire_after=86_400, default_reward=None, **REFITS)
    made = patient.select_batch([offer(0)] * 12)
    patient.observe_batch([one.id for one in made[:8]], [1] * 8)
    wait(3600)
    janitor = worker()
    assert (janitor.options.refit_every, janitor.expire_after, janitor.pending) == (4, 86_400, 4)
    janitor.prune(0)
    agree(offer(1), patient, worker())
    for conflict in ({"refit": False}, {"expire_after": 5}, {"default_reward": 0}):
        with pytest.raises(BanditError, match="Use the same, or a new store"):
            worker(**conflict)
    janitor.expire_after = 60
    assert patient.pending == 0


def test_a_snapshot_from_yesterdays_model_keeps_the_new_items(url):
    today, rows = PlugTS(Scorer(30), item_key="item", store=url), log(300, items=30)
    today.learn(rows, rows["item"] == 25)
    assert PlugTS(Scorer(12), item_key="item", store=url).prune(0) == 0
    agree(catalogue(30), today, PlugTS(Scorer(30), item_key="item", store=url))


def test_no_snapshot_replaces_one_that_knows_more(worker, make_model, offer, url, tmp_path):
    ignorant, informed = worker(**ITEMS), PlugTS(make_model(), **ITEMS)
    informed.learn(offer(0, 20), [0, 1] * 10)
    informed.save(tmp_path / "agent.pt")
    PlugTS.load(tmp_path / "agent.pt", make_model(), store=url)
    ignorant.prune(0)
    agree(offer(1), informed, worker(**ITEMS))


@pytest.mark.parametrize("options", [ITEMS, REFITS])
def test_no_row_stops_a_new_worker(url, options):
    class Priced(nn.Sequential):
        def forward(self, item, price):
            return super().forward(price[:, None].float())

    class WithExtra(Priced):
        def forward(self, item, price, hour):
            return super().forward(item, price)

    def new(kind=Priced):
        torch.manual_seed(0)
        return PlugTS(kind(nn.Linear(1, 1)), store=url, **options)

    whole, real = {"item": [0, 1], "price": [5, 10]}, {"item": [0, 1], "price": [4.5, 9.9]}
    requests = [(new(), whole), (new(), real), (new(WithExtra), real | {"hour": [3, 3]})]
    for id, (agent, rows) in enumerate(requests * 2):
        agent.observe(agent.select(rows, id=id).id, 1)
    execute(url, "DELETE FROM bandit_decisions WHERE id = '3'")
    execute(url, "UPDATE bandit_decisions SET details = 'oops' WHERE id = '4'")
    late = new()
    assert late.select(whole).stored and late.select(real).stored
    if options is ITEMS:
        assert sum(one["showings"] for one in late.item_stats().values()) == 4


def test_a_model_with_a_new_input_rolls_out_past_a_snapshot(url):
    class WithPrice(Scorer):
        def forward(self, user, item, price):
            return super().forward(user, item) - price[:, None]

    old, rows = PlugTS(Scorer(), item_key="item", store=url), log(300)
    old.learn(rows, rows["item"] == 3)
    old.prune(0)
    new = PlugTS(WithPrice(), item_key="item", store=url)
    priced = catalogue(12) | {"price": torch.zeros(12).double()}
    decision = new.select(priced, explore=False)
    assert decision.item == "3" and old.observe(decision.id, 1)
    assert old.item_stats()[3]["showings"] == 1 + (rows["item"] == 3).sum()


def test_a_workers_own_clock_expires_nothing(worker, offer, monkeypatch):
    decision = worker(**ITEMS).select(offer(0))
    monkeypatch.setattr(time, "time", lambda now=time.time: now() + 3600)
    ahead = worker(**ITEMS)
    ahead.select(offer(0))
    assert ahead.expire(older_than=600) == 0 and ahead.observe(decision.id, 1)


def test_snapshots_happen_by_themselves_and_a_damaged_one_is_never_used(url, monkeypatch, caplog):
    monkeypatch.setattr("lightning_bandits.serving.stores.snapshots.SNAPSHOT_EVERY", 10)
    agent, items = PlugTS(store=url), [{"id": "a"}, {"id": "b"}]
    for step in range(25):
        agent.observe(agent.select(items).id, step % 2)
    assert execute(url, "SELECT number FROM bandit_learners") == [(20,)]

    def damage():
        ((content,),) = execute(url, "SELECT content FROM bandit_learners")
        spoilt = content[:900] + bytes([content[900] ^ 1]) + content[901:]
        execute(url, "UPDATE bandit_learners SET content = :spoilt", spoilt=spoilt)

    damage()
    agree(items, agent, PlugTS(store=url))
    assert "is damaged" in caplog.text
    assert execute(url, "SELECT number FROM bandit_learners") == [(25,)]
    agent.prune(0)
    damage()
    with pytest.raises(BanditError, match=r"pruned.*damaged"):
        PlugTS(store=url)
    agent.snapshot()
    agree(items, agent, PlugTS(store=url))


def test_a_worker_with_a_retrained_model_carries_the_snapshot_over(worker, make_model, offer, url):
    old = worker(model_version="monday", **ITEMS)
    old.learn(offer(0, 20), [0, 1] * 10)
    old.observe(old.select(offer(1)).id, 1)
    old.snapshot()
    new = PlugTS(make_model(1), store=url, model_version="tuesday", **ITEMS)
    old.swap(make_model(1), version="tuesday")
    agree(offer(50), old, new)
    old.observe(old.select(offer(1)).id, 1)
    assert [line["model_version"] for line in read_store(url)] == ["monday", "tuesday"]


def test_a_saved_agent_goes_on_from_its_place_in_the_store(
    worker, make_model, offer, url, tmp_path
):
    agent = worker(**REFITS)
    for step in range(12):
        agent.observe(agent.select(offer(step)).id, step % 2)
        if step == 5:
            agent.save(tmp_path / "agent.pt")
    agree(offer(50), agent, PlugTS.load(tmp_path / "agent.pt", make_model(1), store=url))


def test_a_first_release_agents_pending_id_joins_in_a_store_once(url):
    def load():
        model = nn.Sequential(nn.Linear(3, 4), nn.ReLU(), nn.Linear(4, 1))
        return PlugTS.load(
            Path(__file__).parents[2] / "fixtures/format-1/wrapped.pt", model, store=url
        )

    first, second = load(), load()
    assert second.observe(10, 1) and not first.observe(10, 1)
    agree(torch.eye(3), first, second)
    first.prune(0)
    assert load().pending == 0


def test_refusals_name_the_cause(model, tmp_path):
    path, url = tmp_path / "bandit.db", f"sqlite:///{tmp_path / 'bandit.db'}"
    with pytest.raises(BanditError, match="there is no"):
        list(read_store(url))
    assert not path.exists()
    agent = PlugTS(model, store=url)
    shutil.copy(__file__, tmp_path / "text")
    for attempt, message in [
        (lambda: PlugTS(model, store=url, item_key="item"), "use item_key=None"),
        (lambda: PlugTS(store=url), "use a torch model"),
        (lambda: PlugTS(model, store=str(path)), "must be a URL"),
        (lambda: PlugTS(model, store="sqlite://"), "needs a file"),
        (lambda: PlugTS(model, store="mysql://me:secret@127.0.0.1/db"), "SQLite or PostgreSQL"),
        (lambda: PlugTS(model, store="postgresql://me:a@secret@127.0.0.1/db"), "%40"),
        (lambda: PlugTS(model, store=f"sqlite:///{tmp_path / 'text'}"), "not a database"),
        (lambda: copy.deepcopy(agent), "cannot be copied"),
    ]:
        with pytest.raises(BanditError, match=message) as refusal:
            attempt()
        assert "secret" not in str(refusal.value)
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute("UPDATE bandit_store SET schema_version = 3")
    with pytest.raises(BanditError, match="schema 3, which is newer"):
        PlugTS(model, store=url)


def test_a_warm_start_that_a_released_store_holds_does_not_count_again(tmp_path):
    files = Path(__file__).parents[2] / "fixtures/0022533"
    record = runpy.run_path(str(files / "record.py"))
    path = shutil.copy(files / "stored/effects.db", tmp_path)
    agent = record["AGENTS"]["effects"](record["Ranker"](), store=f"sqlite:///{path}")

    def count_batches():
        with closing(sqlite3.connect(path)) as database:
            return database.execute("SELECT count(*) FROM bandit_batches").fetchone()[0]

    before = count_batches()
    agent.warm_start(record["request"](0))
    assert count_batches() == before
    agent.warm_start(record["request"](1))
    assert count_batches() == before + 1


def test_an_outside_rankers_new_version_reaches_every_worker(url):
    first, second = (PlugTS(store=url, sync_every=0) for _ in range(2))
    first.swap(version="v2")
    for agent in (second, PlugTS(store=url), PlugTS(store=url, model_version="canary")):
        agent.observe(agent.select([{"id": "a", "score": 0.1}]).id, 1)
    assert [line["model_version"] for line in read_store(url)] == ["v2", "v2", "canary"]
