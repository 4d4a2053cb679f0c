"""Table 5 on two cores, with the share of its time that is tuning."""

import json
import os
from pathlib import Path

from benchmarks.timing import DATA_FLAGS, command, seconds
from lightning_bandits.io.files import claim_folder


def main() -> None:
    os.environ["MASTER_ADDR"] = "127.0.0.1"
    folder = claim_folder(None, "table5")
    flags = ["--trainer.accelerator", "cpu", "--trainer.devices", "2", "--output_dir", str(folder)]
    whole = seconds(lambda: command("compare", "--config", "table5.yaml", *DATA_FLAGS, *flags))
    trials = [json.loads(path.read_bytes()).values() for path in Path(folder, "cells").glob("*--tuning.json")]
    tuning = sum(trial["seconds"] for cell in trials for trial in cell) / 2
    print(f"Table 5 took {whole / 60:.1f} minutes, of which each rank spent about {tuning / 60:.1f} on tuning.")
    print(f"Its tables and plots are in {folder}.")


if __name__ == "__main__":
    main()
