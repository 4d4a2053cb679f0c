import json

import numpy as np
import pandas as pd
import pytest

from lightning_bandits.errors import BanditError
from lightning_bandits.logs.formats import frames
from tests.logs.decisions import DECISION


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


@pytest.mark.parametrize("kept", [3, 12, 20, 70])
@pytest.mark.parametrize("after", ["", "\n", "\0\0\n"])
def test_a_torn_line_costs_only_its_own_decision(opened, kept, after):
    first, torn, last = (lines(DECISION | {"id": id, "reward": id}) for id in (1, 2, 3))
    log = opened(first + torn[:kept] + after + last + torn[:kept])
    assert log.read(0, 9).click.tolist() == [1, 3]
    assert any("2 decision(s) whose line was cut short, from line 2" in note for note in log.notes)


def test_a_line_may_be_torn_anywhere(opened):
    line = lines(DECISION | {"context": {"new": True, "town": "Å", "x": -1.5e-7, "y": None}})
    log = opened("".join(line[:kept] + "\n" for kept in range(1, len(line))))
    assert len(log) == 1 and f"left out {len(line) - 2} decision(s)" in log.notes[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    "odd",
    [
        {},
        {"item": 7},
        {"new": 1},
        {"user": None},
        {"user": {"age": "old"}},
        {"candidates": "a|7"},
        {"day": "2024-03-01"},
    ],
)
def test_blocks_that_arrow_parses_are_read_as_single_lines_are(opened, monkeypatch, odd):
    usual = {
        "click": True,
        "candidates": ["a", "7"],
        "day": "2024-03",
        "taste": [1, 2],
        "tags": ["x"],
        "none": None,
    }
    records = [
        usual | {"item": "a7"[n % 2], "user": {"age": n % 5 / 2, "new": n % 3 == 0}}
        for n in range(60)
    ]
    content = lines(*records[:40], records[0] | odd) + "\n" + lines(*records[40:])
    whole = opened(content, "whole")
    monkeypatch.setattr(frames, "_JSON_BYTES", 1000)
    parsed = []
    monkeypatch.setattr(
        frames,
        "_parse_lines",
        lambda *given, real=frames._parse_lines: parsed.append(1) or real(*given),
    )
    log = opened(content)
    assert (log.fingerprint, log.origins(0, 99)) == (whole.fingerprint, whole.origins(0, 99))
    assert len(parsed) <= 4


def test_nested_fields_become_columns(opened):
    record = {"item": 2**60 + 1, "click": True, "user": {"taste": [0.5, 2], "new": False}}
    log = opened(lines(record, {"item": 5.0, "click": 0, "user": None}))
    assert log.items == ["5", str(2**60 + 1)]
    assert log.context_names == ["user.taste.0", "user.taste.1", "user.new=false"]
    np.testing.assert_array_equal(log.read(0, 2).context, [[0.5, 2, 1], [0.5, 2, 0]])


@pytest.mark.parametrize("write", [json.dumps, repr])
@pytest.mark.parametrize("save", ["to_csv", "to_parquet", "to_json"])
def test_json_in_a_cell_is_read_as_its_fields(opened, spelt, write, save):
    users = [{"plan": "free", "seen": {"ads": 3}, "taste": [0.5, 2]}, {"plan": "paid", "on": True}]
    table = pd.DataFrame({"context": [*users, None], "item": list("aba"), "click": [0, 1, 0]})
    nested = opened(table.to_json(orient="records", lines=True), "nested")
    table["context"] = [*map(write, users), None]
    options = {"orient": "records", "lines": True} if save == "to_json" else {"index": False}
    packed = opened(getattr(table, save)(**options))
    assert "seen.ads" in packed.context_names
    assert packed.fingerprint == nested.fingerprint


def test_broken_json_in_a_cell_is_a_bad_line_but_brackets_alone_are_text(opened):
    content = 'user\titem\tclick\n{"age": 3}\ta\t1\n{"age": 4}\tb\t0\n{"ag\ta\t0\n'
    with pytest.raises(BanditError, match="line 4: 'user' is not valid JSON"):
        opened(content)
    assert len(opened(content, skip_bad_lines=True)) == 2
    ranges = opened("age,item,click\n[18-25),a,1\n[25-40),b,0\n")
    assert ranges.context_names == ["age=[18-25)", "age=[25-40)"]
