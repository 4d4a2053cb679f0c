import json

import pytest

from lightning_bandits.cli import main

LOG = "item,reward,propensity,os\x1b[2J\na,4,0.8,x\nb,-1,0.2,y\na,0,0.8,y\n"


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def evaluate(content, *flags):
        (tmp_path / r"$\bad$.csv").write_text(content)
        main(["evaluate", "--log", r"$\bad$.csv", "--policy", "uniform", "--output_dir", "out", *flags])
        return json.loads((tmp_path / "out/summary.json").read_text())

    return evaluate


def test_table_plot_and_summary(run, tmp_path, capsys):
    summary = run(LOG)
    assert (summary["format"], summary["verdict"]) == (1, "unsupported")
    assert summary["estimates"]["ips"]["value"] == pytest.approx((4 * 0.625 - 2.5) / 3)
    assert summary["effective_sample_size"] == pytest.approx(2)
    assert list(summary["estimates"]) == ["ips", "snips", "dm", "dr"]
    assert all(each["low"] < each["value"] < each["high"] for each in summary["estimates"].values())
    assert (tmp_path / "out/estimates.png").read_bytes().startswith(b"\x89PNG")
    printed = capsys.readouterr().out
    assert "Mean reward" in printed
    assert "cannot support a verdict" in printed
    assert "\x1b" not in printed


@pytest.mark.parametrize("propensity", ["", "0", "1.2"])
def test_a_bad_propensity_is_refused_with_its_line(run, tmp_path, capsys, propensity):
    with pytest.raises(SystemExit):
        run(LOG.replace("0.2", propensity))
    assert "line 3: the propensity" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_uniform_logging_has_to_be_stated(run, capsys):
    with pytest.raises(SystemExit):
        run("item,click\na,1\n")
    assert "--data.uniform true" in capsys.readouterr().err
    assert run("item,click\na,1\n", "--data.uniform", "true")["estimates"]["snips"]["value"] == 1
