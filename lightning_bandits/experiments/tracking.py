"""Weights & Biases, kept from ever prompting, hanging or ending a run."""

import logging
import netrc
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from pytorch_lightning.loggers import Logger

from lightning_bandits.errors import BanditError
from lightning_bandits.experiments.settings import WandbSettings

_log = logging.getLogger(__name__)
_PATIENCE = 30  # seconds


def resolve_mode(mode: str) -> str:
    """online, offline or disabled."""
    if mode == "online" and not logged_in():
        raise BanditError("--wandb.mode online needs a login: run `wandb login`, or set WANDB_API_KEY.")
    if mode != "auto":
        return mode
    if (chosen := os.environ.get("WANDB_MODE")) in ("offline", "disabled"):
        return chosen
    if logged_in():
        return "online"
    _log.info("W&B is offline: `wandb login` shows runs live, and `wandb sync FOLDER/wandb/offline-*` uploads one.")
    return "offline"


def logged_in() -> bool:
    if os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_IDENTITY_TOKEN_FILE"):
        return True
    host = urlsplit(os.environ.get("WANDB_BASE_URL", "https://api.wandb.ai")).netloc
    for path in filter(None, [os.environ.get("NETRC")]) if "NETRC" in os.environ else ("~/.netrc", "~/_netrc"):
        try:
            return host in netrc.netrc(Path(path).expanduser()).hosts
        except (OSError, ValueError, netrc.NetrcParseError):
            continue
    return False


class WandbRun(Logger):
    """One W&B run, with the round as its axis. After a failure it warns once and goes quiet."""

    def __init__(self, options: WandbSettings, mode: str, folder: Path, config: dict[str, Any]) -> None:
        super().__init__()
        self._run: Any = None
        self._failed = False
        if mode != "online":
            os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        with self._surviving():
            try:
                self._start(options, mode, folder, config)
            except Exception as error:
                if mode != "online":
                    raise
                _log.warning(f"W&B cannot be reached, so it records offline: {_first_line(error)}")
                self._start(options, "offline", folder, config)

    @property
    def name(self) -> str:
        return "wandb"

    @property
    def version(self) -> str:
        return self._run.id if self._run else ""

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        pass  # the whole config is given at the start

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        if not self._failed:
            with self._surviving():
                self._run.log(dict(metrics))

    def close(self, summary: dict[str, Any] | None) -> None:
        """Without a summary, the run is marked as failed."""
        if self._run is not None:
            with self._surviving():
                self._run.summary.update(summary or {})
            with self._surviving():
                self._run.finish(exit_code=int(summary is None))

    def _start(self, options: WandbSettings, mode: Any, folder: Path, config: dict[str, Any]) -> None:
        import wandb

        self._run = wandb.init(
            mode=mode,
            dir=folder,
            name=folder.name,
            project=options.project,
            entity=options.entity,
            group=options.group or f"{config['algorithm']} on {config['dataset']}",
            tags=options.tags,
            config=config,
            reinit="create_new",
            settings=wandb.Settings(
                init_timeout=_PATIENCE, finish_timeout=_PATIENCE, login_timeout=1, silent=True, console="off"
            ),
        )
        self._run.define_metric("round")
        self._run.define_metric("*", step_metric="round")
        if mode == "online":
            _log.info(f"W&B: {self._run.url}")

    @contextmanager
    def _surviving(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._failed:
                _log.warning(f"W&B failed, and the run goes on without it: {_first_line(error)}")
            self._failed = True


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0] or type(error).__name__
