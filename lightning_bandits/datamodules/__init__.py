"""DataModules that stream rounds."""

from lightning_bandits.datamodules.base import BanditDataModule
from lightning_bandits.datamodules.replay import ReplayDataModule
from lightning_bandits.datamodules.synthetic import SphereDataModule, WheelDataModule
from lightning_bandits.datamodules.table import TableDataModule

__all__ = ["BanditDataModule", "ReplayDataModule", "SphereDataModule", "TableDataModule", "WheelDataModule"]
