"""`make bench` runs every benchmark; `make bench ARGS="rounds replay"` runs some.

Each prints Markdown. The named tables come from DATA_DIR if that is set, as with --data.dir.
"""

import os
import subprocess
import sys

NAMES = [
    "rounds",
    "cores",
    "compiling",
    "replay",
    "serving",
    "decisions",
    "untuned",
    "bakeoff",
    "softmax",
    "text",
    "own_networks",
    "verdicts",
    "fitting",
    "exploring",
    "feedback",
    "stores",
]

environment = os.environ | {
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "OMP_NUM_THREADS": "1",
}
for name in sys.argv[1:] or NAMES:
    if name not in NAMES:
        sys.exit(f"There is no benchmark {name!r}. The names are {', '.join(NAMES)}.")
    print(f"\n## {name}\n", flush=True)
    subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], env=environment, check=True)
