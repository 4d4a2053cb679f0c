"""The built-in data modules, and a place for your own: see `moons.py`."""

from datamodules.moons import MoonsDataModule
from lightning_bandits.datamodules import (
    BanditDataModule,
    DatasetDataModule,
    DriftDataModule,
    ReplayDataModule,
    SphereDataModule,
    TableDataModule,
    WheelDataModule,
)

__all__ = [
    "BanditDataModule",
    "DatasetDataModule",
    "DriftDataModule",
    "MoonsDataModule",
    "ReplayDataModule",
    "SphereDataModule",
    "TableDataModule",
    "WheelDataModule",
]
