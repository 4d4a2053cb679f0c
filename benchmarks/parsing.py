"""How fast an R6B log is parsed into the cache, and read back from it."""

import os
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

from lightning_bandits.logs.open import open_log
from lightning_bandits.logs.synthetic import write_synthetic_log
from lightning_bandits.logs.truth import truth_path

EVENTS = 1_000_000
PARTITION = 80_000


def main() -> None:
    print(f"| R6B, {EVENTS:,} lines | Parsed, lines/s | Read from the cache, events/s | Cache, bytes/event |")
    print("|---|---:|---:|---:|")
    for label, name in (("Plain", "clicks.log"), ("Gzipped", "clicks.log.gz")):
        with tempfile.TemporaryDirectory() as folder, patch.dict(os.environ, LIGHTNING_BANDITS_CACHE=folder):
            path = Path(folder, name)
            write_synthetic_log(path, EVENTS)
            truth_path(path).unlink()  # A real log has no true rates to work out.
            start = time.perf_counter()
            log = open_log(path)
            parsed = time.perf_counter()
            events = sum(map(len, log.chunks(PARTITION)))
            read = time.perf_counter()
            size = sum(file.stat().st_size for file in Path(folder, "logs").iterdir())
        rates = f"{round(events / (parsed - start), -3):,.0f} | {round(events / (read - parsed), -4):,.0f}"
        print(f"| {label} | {rates} | {size / events:.0f} |")


if __name__ == "__main__":
    main()
