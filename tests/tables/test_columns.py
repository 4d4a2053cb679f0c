import pandas as pd
import pytest

from lightning_bandits import TableDataModule
from lightning_bandits.tables.columns import type_columns
from lightning_bandits.tables.encoder import Encoder


def test_each_kind_of_column_is_reported(read):
    rows = range(40)
    columns = {
        "key": [1000 + 3 * row for row in rows],
        "remark": [f"said {row} things" for row in rows],
        "blank": [""] * 40,
        "zip": ["01234", "90210"] * 20,
        "doors": ["2", "3", "4", "5more"] * 10,
        "size": ["oops", *(row / 3 for row in rows[1:])],
        "day": ["13/01/2024", "02/03/2024"] * 20,
        "Label": ["10", "9.0", "9", "NA"] + ["10", "9"] * 18,
    }
    table = read(columns)
    assert table.classes == ["9", "10"]
    assert table.features["zip"].cat.categories.tolist() == ["01234", "90210"]
    assert table.features["day"][1] == pd.Timestamp("2024-03-02", tz="UTC")
    assert table.notes == [
        "The classes are in the column 'Label'. For another, set --data.target.",
        "Dropped 1 row(s) with no label, from line 5.",
        "Categories (2): 'zip', 'doors'.",
        "Dates (1): 'day'.",
        "Dropped as empty (1): 'blank'.",
        "Dropped as ids (1): 'key'.",
        "Dropped as ids or names (1): 'remark'.",
        "Numbers (1): 'size'.",
        "'size' holds numbers, so 1 other cell(s) count as missing: 'oops', from line 2.",
    ]


def test_a_comma_in_a_category_is_no_decimal_comma():
    frame = pd.DataFrame({"reason": ["1,2", *["3", "4", "3; 8"] * 10], "size": "1.5"})
    _, notes = type_columns(frame)
    assert notes == ["Categories (1): 'reason'.", "Numbers (1): 'size'."]


@pytest.mark.parametrize("name", ["shop_id", "userId", "Store ID", "zip:token"])
@pytest.mark.parametrize("dtype", [int, float, str])
def test_ids_that_repeat_are_categories(name, dtype):
    frame = pd.DataFrame({name: pd.Series([6, 7, 8] * 10).astype(dtype), "class": ["a", "b"] * 15})
    data = TableDataModule(frame)
    assert data.encoder.output_names == [f"{name}=6", f"{name}=7", f"{name}=8"]

    # A policy finds the same level in a number and in text.
    saved = Encoder.from_state(data.policy_inputs()["encoder"])
    for cell in (7, 7.0, "7"):
        assert (saved.transform(pd.DataFrame({name: [cell]})) == data.features[1].numpy()).all()


def test_amounts_stay_numbers_though_their_names_end_in_id():
    frame = pd.DataFrame({"paid": [6, 7, 8] * 10, "Id": [0.5, 1.5, 2.5] * 10})
    _, notes = type_columns(frame)
    assert notes == ["Numbers (2): 'paid', 'Id'."]
