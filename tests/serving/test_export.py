import pytest
import torch
from torch import nn

from lightning_bandits import BanditError, PlugTS, PlugTSG, PlugTSP
from lightning_bandits.cli import main


@pytest.mark.parametrize(
    ("kind", "options", "suffix"),
    [(PlugTSP, {}, ".pt2"), (PlugTSG, {"layers": ["item", "body.0", "out"]}, ".onnx")],
)
def test_an_export_is_the_posterior_for_any_count(model, offer, exported, tmp_path, kind, options, suffix):
    agent, path = kind(model, **options), tmp_path / f"agent{suffix}"
    agent.warm_start(offer(0, 12))
    agent.export(path)
    run = exported(path)
    for count in (1, 2, 17):
        torch.testing.assert_close(run(offer(count, count)), agent.posterior(offer(count, count)))
    assert model.training and not model.out._forward_hooks


def test_the_command_takes_the_model_by_class_path(exported, tmp_path, capsys):
    agent, rows = PlugTS(nn.Linear(3, 1)), torch.randn(5, 3)
    agent.warm_start(rows)
    agent.save(tmp_path / "agent.pt")
    flags = ["export", "--policy", str(tmp_path / "agent.pt"), "--output", str(tmp_path / "agent.pt2")]
    with pytest.raises(SystemExit):
        main(flags)
    assert "--model.class_path" in capsys.readouterr().err
    main(
        [
            *flags,
            "--model.class_path",
            "torch.nn.Linear",
            "--model.init_args",
            "{in_features: 3, out_features: 1}",
        ]
    )
    torch.testing.assert_close(exported(tmp_path / "agent.pt2")(rows), agent.posterior(rows))


def test_refusals_name_the_cause(model, offer, tmp_path):
    with pytest.raises(BanditError, match="no candidates yet"):
        PlugTS(model).export(tmp_path / "agent.pt2")
    with pytest.raises(BanditError, match=r"must end in \.pt2"):
        PlugTS(model).export(tmp_path / "agent.bin", offer(0))
    with pytest.raises(BanditError, match=r"'body\.1'.*Leave it out"):
        PlugTSG(model).export(tmp_path / "agent.pt2", offer(0))
    assert not any(tmp_path.iterdir())
