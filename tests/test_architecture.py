import ast
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LAYERS = [
    "errors limits files text settings config_files class_paths storage state randomness team linalg types problem",
    "features losses networks precision history propensities algorithm",
    "refit",
    "explorers agent fast_agent compiled assembly serving policy",
    "tables logs environments evaluation results",
    "metrics distributed batch_loop datamodules module callbacks",
    "experiments reports cli __main__ __init__",
]
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names.split()}
HEAVY = {
    "pytorch_lightning": 5,
    "lightning_fabric": 5,
    "torchmetrics": 5,
    "wandb": 6,
    "pandas": 4,
    "sklearn": 4,
}


@pytest.mark.parametrize("part", DEPTH)
def test_a_layer_imports_only_from_those_above_it(part):
    package = ROOT / "lightning_bandits"
    paths = [*package.glob(f"{part}.py"), *package.glob(f"{part}/*.py")]
    assert paths and {path.stem for path in package.glob("[!_]*") if path.suffix != ".typed"} <= set(DEPTH)
    for path in paths:
        for node in ast.parse(path.read_text(encoding="utf-8")).body:
            if not isinstance(node, ast.Import | ast.ImportFrom):
                continue
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for top, *rest in (f"{prefix}{alias.name}".split(".") for alias in node.names):
                assert top not in ("callbacks", "datamodules"), path
                assert (DEPTH[rest[0]] if top == "lightning_bandits" else HEAVY.get(top, 0)) <= DEPTH[part], path


@pytest.mark.parametrize(
    ("code", "unwanted"),
    [
        ("from lightning_bandits import PlugTS", {"pytorch_lightning", "wandb", "pandas", "sklearn", "numba"}),
        ("from lightning_bandits.cli import main; main(['--help'])", {"torch", "numpy", "pydantic"}),
    ],
)
def test_light_imports(code, unwanted):
    script = f"{code}; import sys; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True).split())
    assert "lightning_bandits" in loaded and not loaded & unwanted
