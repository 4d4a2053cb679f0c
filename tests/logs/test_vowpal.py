import pytest

from lightning_bandits.errors import BanditError

TEXT = """\
shared |User name=Tom age:0.5
|Action sport
0:-1:0.25 |Action news length:2

shared |User:2 age:0.75 | device:phone
0:0:0.5 |Action length:2 news
|Action music
|Action sport
"""


def test_cb_adf(opened, spelt):
    log = opened(TEXT)
    news, sport = "Action^length:2.0 Action^news", "Action^sport"
    assert spelt(log) == [
        ({"User^name=Tom": 1, "User^age": 0.5}, [sport, news], news, 1, 0.25),
        ({"User^age": 1.5, "device=phone": 1}, [news, "Action^music", sport], news, 0, 0.5),
    ]
    assert log.item_feature_names == ["Action^length", "Action^music", "Action^news", "Action^sport"]
    assert log.item_features.tolist() == [[0, 0, 0, 1], [2, 0, 1, 0], [0, 1, 0, 0]]
    assert log.uniform is False
    assert [log.where(index)[-6:] for index in (0, 1)] == ["line 3", "line 6"]


def test_tags_name_items_and_the_shared_line_is_optional(opened, spelt):
    assert spelt(opened("a| x\n7:0.5:0.5 b| x\n\n")) == [({}, ["a", "b"], "b", -0.5, 0.5)]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("0:0:0.5", "0:0:0", "line 6: the propensity '0'"),
        ("0:0:0.5", "0:0:1.5", "line 6: the propensity '1.5'"),
        ("0:0:0.5", "0:x:0.5", "line 6: the cost 'x'"),
        ("0:0:0.5", "", "line 5: no action"),
        ("|Action music", "0:1:0.5 |Action music", "line 7: the event has a second label"),
        ("|Action music", "shared | x", "line 7: a shared line must start"),
        ("|Action music", "music", "line 7: expected"),
        ("age:0.75", "age:inf", "line 5: the feature value 'inf'"),
    ],
)
def test_a_bad_line_spoils_its_event_alone(opened, old, new, message):
    with pytest.raises(BanditError, match=message):
        opened(TEXT.replace(old, new))
    log = opened(TEXT.replace(old, new), skip_bad_lines=True)
    assert len(log) == 1
    assert "Bad lines skipped: 1." in log.notes[0]
