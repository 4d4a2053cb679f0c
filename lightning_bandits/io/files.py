"""Writing files so that a crash or a full disk never leaves half of one."""

import itertools
import json
import logging
import os
import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from lightning_bandits.errors import BanditError

_log = logging.getLogger(__name__)

RUNS = Path("runs")
# A writer may be on another machine, so only time tells that it has died.
_ABANDONED_SECONDS = 3600


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path that takes the place of `path` only if the block succeeds."""
    scratch = path.with_name(f".{os.getpid()}-{threading.get_ident()}-{path.name}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        remove_scratch(path.parent, path.name, _ABANDONED_SECONDS)
        yield scratch
        with scratch.open("rb+") as written:
            os.fsync(written.fileno())
        scratch.replace(path)
    except OSError as error:
        raise BanditError(f"Cannot write {path}: {error.strerror or error}.") from error
    finally:
        with suppress(OSError):
            scratch.unlink()


def remove_scratch(folder: Path, name: str | None = None, idle_seconds: float = 0) -> None:
    """Remove the scratch files that killed processes have left.

    Args:
        folder: Where to look.
        name: The file that they were writing. By default, any.
        idle_seconds: Spare those that were written to within so many seconds.
    """
    target = ".+" if name is None else re.escape(name)
    pattern = re.compile(rf"\.\d+-\d+-{target}")
    for scratch in folder.glob(".*-*-*"):
        with suppress(OSError):
            is_idle = not idle_seconds or time.time() - scratch.stat().st_mtime > idle_seconds
            if is_idle and pattern.fullmatch(scratch.name):
                scratch.unlink()


def write_text(path: Path, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(content, indent=2, ensure_ascii=False, allow_nan=False) + "\n")


def claim_folder(wanted: Path | None, name: str) -> Path:
    """Create a results folder that no earlier run has written to, and prove that it is writable.

    Args:
        wanted: It is used if it is new or empty. Otherwise `wanted-2` is tried, and so on.
        name: Without `wanted`, the folder is `runs/<name>-<time>`.
    """
    stem = "".join(letter if letter.isalnum() else "-" for letter in name)
    base = wanted or RUNS / f"{stem}-{time.strftime('%Y%m%d-%H%M%S')}"
    if base.name in ("", ".."):
        base = base.resolve() / stem
    for attempt in itertools.count(1):
        folder = base if attempt == 1 else base.with_name(f"{base.name}-{attempt}")
        try:
            folder.mkdir(parents=True, exist_ok=True)
            if not any(folder.iterdir()):
                # Exclusive creation settles a race between two runs that start together.
                with suppress(FileExistsError):
                    (folder / ".lightning-bandits").touch(exist_ok=False)
                    break
        except OSError as error:
            raise BanditError(
                f"Cannot write to the output folder {folder}: {error.strerror}. "
                "Choose another --output_dir."
            ) from error
    if wanted and folder != base:
        _log.warning("%s is not empty, so it is left as it is. Writing to %s.", base, folder)
    return folder


def cache_folder() -> Path:
    """Return where downloads, parsed logs and compiled kernels are kept."""
    chosen = os.environ.get("LIGHTNING_BANDITS_CACHE")
    if chosen:
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "lightning-bandits"
