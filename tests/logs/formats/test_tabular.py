import io
import json
from pathlib import Path

import pandas as pd
import pytest

from lightning_bandits.errors import BanditError
from lightning_bandits.logs.formats import frames
from lightning_bandits.logs.open import open_log
from tests.logs.decisions import DECISION

CSV = """\
time,item,click,propensity,candidates,age,city
2024-03-13 10:00,007,1,0.5,007|7,30,Oslo
2024-03-14 10:00,NA,0,0.125,7|NA|007,,None
2024-03-15 10:00,7,0,0.25,7|NA,50.5,Oslo
"""
EVENTS = [
    ({"age": 30, "city=Oslo": 1}, ["007", "7"], "007", 1, 0.5),
    ({"age": 40.25, "city=None": 1}, ["7", "NA", "007"], "NA", 0, 0.125),
    ({"age": 50.5, "city=Oslo": 1}, ["7", "NA"], "7", 0, 0.25),
]


def frame():
    types = {"item": str, "age": float}
    table = pd.read_csv(io.StringIO(CSV), dtype=types, keep_default_na=False, na_values=[""])
    return table.assign(candidates=table["candidates"].str.split("|"))


def workbook():
    frame().to_excel(buffer := io.BytesIO(), index=False)
    return buffer.getvalue()


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def test_named_columns(opened, spelt):
    log = opened(CSV)
    assert spelt(log) == EVENTS
    assert (log.uniform, log.smallest_propensity) == (False, 0.125)
    assert log.context_mean.tolist() == [40.25, 0, 0]
    assert log.context_scale.tolist() == [10.25, 1, 1]
    assert any("1 in 'age'" in note for note in log.notes)


@pytest.mark.parametrize(
    "content",
    [
        lambda: CSV.replace(",", ";").replace(".", ","),
        lambda: CSV.replace(",1,", ",yes,").replace(",0,", ",FALSE,"),
        lambda: CSV.replace("0.5,007|", "50%,007|"),
        lambda: CSV.replace("|", " "),
        lambda: CSV.replace("|", "; "),
        lambda: CSV.replace("time,item,click,propensity", "Timestamp,Item ID,Clicked,PScore"),
        lambda: "Clicks in March\n\n" + CSV.replace("2024-03-13", "13/03/2024"),
        lambda: "\n".join(CSV.splitlines()[index] for index in (0, 3, 1, 2)),
        lambda: frame().to_csv(),
        lambda: frame().assign(candidates=frame()["candidates"].map(json.dumps)).to_csv(sep="\t"),
        lambda: frame().to_json(orient="records", lines=True),
        lambda: (
            frame()
            .astype({"time": "datetime64[s]", "click": bool, "city": "category"})
            .to_parquet()
        ),
        workbook,
    ],
    ids=range(13),
)
def test_the_same_log_saved_another_way(opened, content):
    assert opened(content()).fingerprint == opened(CSV, "clean").fingerprint


def test_options_name_the_columns(opened, spelt):
    content = CSV.replace("time,item,click,propensity,candidates", "when,what,earned,p,offer")
    with pytest.raises(BanditError, match=r"holds the item\. Name it with --data\.item"):
        opened(content)
    names = {
        "time": "when",
        "item": "What",
        "reward": "earned",
        "propensity": "p",
        "candidates": "offer",
    }
    assert spelt(opened(content, **names)) == EVENTS
    assert opened(content, **names, user_features="age").context_names == ["age"]
    assert opened(content, **names, ignore=["AGE"]).context_names == ["city=None", "city=Oslo"]
    with pytest.raises(BanditError, match="Did you mean 'age'"):
        opened(content, **names, ignore="agee")


@pytest.mark.parametrize(
    ("column", "option"), [("action", "--data.item"), ("reward", "--data.reward")]
)
def test_two_likely_columns_are_not_guessed_between(opened, column, option):
    with pytest.raises(BanditError, match=option):
        opened(CSV.replace("age", column))


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("0.125", "0", "the propensity '0' is not above 0"),
        ("0.125", "1.01", "the propensity '1.01'"),
        ("0.125", "high", "the propensity 'high'"),
        (",NA,0", ",NA,3", "the click '3'"),
        (",NA,0", ",NA,", "the click is missing"),
        (",NA,0", ",,0", "the item is missing"),
        (",NA,0", ",8,0", "the shown item '8'"),
        ("7|NA|007", "NA|NA", "the candidate 'NA' is listed twice"),
        ("2024-03-14 10:00", "soon", "the time 'soon'"),
        (",,None", ",inf,None", "'age' is infinite"),
        (",,None", ",,None,1", "it has more or fewer cells"),
    ],
)
def test_a_bad_row_is_named_or_skipped(opened, old, new, cause):
    with pytest.raises(BanditError, match=f"log, line 3: {cause}"):
        opened(CSV.replace(old, new))
    log = opened(CSV.replace(old, new), skip_bad_lines=True)
    assert log.read(0, 9).propensity.tolist() == [0.5, 0.25]
    assert log.notes[-1].startswith("Bad lines skipped: 1.")


def test_uniform_is_detected_or_stated_but_never_assumed(opened):
    rounded = "item,click,propensity\na,1,0.333\nb,0,0.333\nc,0,0.333\n"
    assert opened(rounded).uniform is True
    assert opened(rounded.replace("0.333", "0.3")).uniform is False
    with pytest.raises(BanditError, match=r"line 2: the propensity '0\.3' is not 1 over"):
        opened(rounded.replace("0.333", "0.3"), uniform=True)
    bare = "item,click\na,1\nb,0\n"
    assert opened(bare).uniform is None
    assert opened(bare, uniform=True).read(0, 2).propensity.tolist() == [0.5, 0.5]
    with pytest.raises(BanditError, match="line 3: the propensity is missing"):
        opened(CSV.replace("0.125", "")).require_propensities()


def test_the_open_bandit_dataset(tmp_path, spelt):
    (tmp_path / "item_context.csv").write_text(
        ",item_id,item_feature_0\n0,0,-0.5\n1,1,0.5\n2,2,1.5\n"
    )
    (tmp_path / "men.csv").write_text(
        ",timestamp,item_id,position,click,propensity_score,user_feature_0,user-item_affinity_0\n"
        "0,2019-11-24 00:01:03.979311+00:00,2,3,0,0.04,cef3,0.0\n"
        "1,2019-11-24 00:01:45.406608+00:00,0,1,1,1e-06,81ce,2.0\n"
    )
    log = open_log(tmp_path)
    assert spelt(log)[0] == (
        {"position": 3, "user_feature_0=cef3": 1},
        ["0", "1", "2"],
        "2",
        0,
        0.04,
    )
    assert (log.smallest_propensity, log.item_features.tolist()) == (1e-6, [[-0.5], [0.5], [1.5]])


def test_a_decision_log(opened, spelt):
    earlier = DECISION | {
        "time": 3.5,
        "context": {"item": 4, "os": "mac"},
        "click": 7,
        "model": "v2",
    }
    log = opened(lines(DECISION | {"context": {"item": 2, "os": "ios"}}, earlier))
    assert spelt(log) == [
        ({"item": 4, "os=mac": 1}, ["a b", "c"], "c", -2.5, 0.31),
        ({"item": 2, "os=ios": 1}, ["a b", "c"], "c", -2.5, 0.31),
    ]
    with pytest.raises(BanditError, match="line 2: the propensity is missing"):
        opened(lines(DECISION, DECISION | {"id": 18, "propensity": None})).require_propensities()
    with pytest.raises(BanditError, match="line 2: this decision log has format 2, from a newer"):
        opened(lines(DECISION, DECISION | {"format": 2}), skip_bad_lines=True)
    with pytest.raises(BanditError, match="line 2: it is not valid JSON"):
        opened(lines(DECISION, DECISION)[:-2] + ",}")


def test_a_decision_that_was_logged_twice_counts_once(tmp_path):
    (tmp_path / "1.jsonl").write_text(lines(DECISION, DECISION | {"id": "mine", "reward": 2}))
    (tmp_path / "2.jsonl").write_text(
        lines(DECISION | {"reward": 0}, DECISION | {"time": 10, "reward": 3})
    )
    log = open_log(tmp_path)
    assert log.read(0, 9).click.tolist() == [-2.5, 2, 3]
    assert any(
        note.startswith("Left out 1 line(s) with a repeated decision id") for note in log.notes
    )


def test_every_id_that_an_agent_can_log_is_read_as_it_is(opened, spelt):
    ids = ["1", "1.0", "True", "true", " ", "a b", "a  b", "é", "e\u0301", "NA", "x|y", "[z]", "\n"]
    log = opened(
        lines(
            *(DECISION | {"id": id, "candidates": ids, "item": item} for id, item in enumerate(ids))
        )
    )
    assert [event[1:3] for event in spelt(log)] == [(ids, item) for item in ids]


def test_a_name_in_another_case_is_the_same_column(tmp_path, opened, spelt):
    (tmp_path / "days").mkdir()
    (tmp_path / "days/1.csv").write_text("item,click,Shoe Size\na,1,40\n")
    (tmp_path / "days/2.csv").write_text("shoe_size,ITEM,Click\n44,b,0\n")
    records = opened(
        lines(
            {"item": "a", "click": 1, "Shoe Size": 40}, {"item": "b", "click": 0, "shoe_size": 44}
        )
    )
    for log in (open_log(tmp_path / "days"), records):
        assert [event[0] for event in spelt(log)] == [{"shoe_size": 40}, {"shoe_size": 44}]
    assert opened("item,click,x,X\na,1,2,3\n").context_names == ["x", "X"]


def test_a_row_of_totals_is_no_event(opened):
    assert opened("item,reward\na,4\nb,2.5\nTotal,6.5\n").items == ["a", "b"]


@pytest.mark.parametrize("version", [1, 1.0, "1"])
def test_a_decision_log_that_another_program_has_rewritten(opened, version):
    assert opened(lines(DECISION | {"format": version})).context_names == []
    with pytest.raises(BanditError, match="is one JSON array"):
        opened(json.dumps([DECISION], indent=2))


def test_evidence_in_the_last_chunk_counts(opened, monkeypatch):
    monkeypatch.setattr(frames, "_MAX_ROWS", 10)
    rows = (
        ["02/03/2024;a;1,250;1"] * 10 + ["01/04/2024;a;0;2"] * 10 + ["29/02/2024;a;0,5;gold"] * 10
    )
    log = opened("\n".join(["date;item;reward;tier", *rows]))
    assert log.read(0, 30).click[::10].tolist() == [0.5, 1.25, 0]
    assert log.context_names == ["tier=1", "tier=2", "tier=gold"]


@pytest.mark.parametrize("name", ["userId", "UserID", "userid", "uid", "id_user", "zip:token"])
def test_ids_are_no_amounts_however_they_are_named(opened, name):
    header = f"{name}\tpaid\titem_id:token\trating:float\ttimestamp:float\n"
    log = opened(header + "11\t5\ta\t4\t900\n12\t6\tb\t2\t100\n", reward="rating")
    assert log.context_names == ["paid", f"{name}=11", f"{name}=12"]
    assert log.read(0, 2).click.tolist() == [2, 4]


def test_a_column_of_choices_is_a_policy(cli):
    rows = [f"{row % 2}.0,{row % 2},0.5,{'0|1' if row % 3 else '1|0'},1" for row in range(400)]
    Path("log.csv").write_text("\n".join(["item,click,propensity,candidates,new", *rows]))
    cli("evaluate --log log.csv --policy choice:new --output_dir out")
    estimates = json.loads(Path("out/summary.json").read_text())["estimates"]
    values = {name: estimate["value"] for name, estimate in estimates.items()}
    assert values == pytest.approx({"ips": 1, "snips": 1, "dm": 1, "dr": 1}, abs=0.01)
    Path("log.csv").write_text("item,click,new\na,1,a\nb,0,c\n")
    message = cli.refusal(cli, "evaluate --log log.csv --policy choice:new")
    assert "line 3: the new policy's choice 'c' is not among" in message


def test_ids_that_differ_in_letter_case_stay_apart_with_a_note(opened):
    log = opened("item,click\nhat,1\nHAT,0\n")
    assert "Ids are text, so the likes of 'HAT', 'hat' are different items." in log.notes
