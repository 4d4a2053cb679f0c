import itertools

import pytest
import torch
from pytorch_lightning import LightningModule, Trainer
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_bandits import BanditError, PlugTS
from lightning_bandits.callbacks import PrecisionBuilder

ROWS = torch.randn(40, 3, generator=torch.Generator().manual_seed(0))

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class Owner(LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(3, 5), nn.ReLU(), nn.Dropout(0.2), nn.Linear(5, 1))

    def forward(self, rows):
        return self.net(rows)

    def training_step(self, batch):
        return (self(batch[0]) - batch[1]).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class Endless:
    def __iter__(self):
        return ((rows, rows[:, :1]) for rows in itertools.cycle(ROWS.split(8)))


def fit(callbacks, loader=None, **options):
    owner, quiet = Owner(), {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    loader = loader or DataLoader(TensorDataset(ROWS, ROWS[:, :1]), 8, shuffle=True)
    Trainer(accelerator="cpu", callbacks=callbacks, enable_model_summary=False, **quiet, **options).fit(owner, loader)
    return owner


@pytest.mark.parametrize(
    "options",
    [
        {"max_epochs": 3},
        {"max_steps": 7},
        {"max_steps": 5, "loader": Endless()},
        {"max_epochs": 2, "devices": 2, "strategy": "ddp_fork"},
    ],
)
def test_z_holds_every_training_row_once_at_the_final_weights(tmp_path, options):
    trained = fit([PrecisionBuilder(tmp_path / "agent.pt")], **options)
    phi = nn.functional.pad(trained.net[:2](ROWS).detach(), (0, 1), value=1.0)
    variance = 0.05 * (phi @ torch.linalg.inv(torch.eye(6) + phi.T @ phi) * phi).sum(1)
    mean, std = PlugTS.load(tmp_path / "agent.pt", Owner()).posterior(ROWS)
    assert std.allclose(variance.sqrt(), rtol=1e-3) and mean.allclose(trained.eval()(ROWS)[:, 0])


def test_training_is_as_it_would_have_been(tmp_path):
    runs = [
        (fit(callbacks, max_epochs=2).state_dict(), torch.get_rng_state())
        for callbacks in ([], [PrecisionBuilder(tmp_path / "agent.pt")])
    ]
    torch.testing.assert_close(*runs, rtol=0, atol=0)


def test_mistakes_stop_training_at_its_start(tmp_path):
    with pytest.raises(BanditError, match="needs a DataLoader"):
        fit([PrecisionBuilder(tmp_path / "agent.pt")], iter(Endless()), max_epochs=1)
    with pytest.raises(BanditError, match="model failed"):
        fit([PrecisionBuilder(tmp_path / "agent.pt", inputs=lambda batch: batch[1])], Endless(), max_epochs=1)
