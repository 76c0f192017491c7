"""wandb and TensorBoard. Each has a thread of its own, so neither can stall or stop training."""

import importlib.util
import netrc
import os
import queue
import secrets
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from lightron_core.checkpoint.places import local_folder
from lightron_core.config import Config
from lightron_core.errors import LightronError, first_line
from lightron_core.report.console import Console

_PATIENCE_SECONDS = 30
Lines = Iterator[dict[str, Any]]
Warn = Callable[[str], None]


class Tracker:
    def __init__(self, name: str, consume: Callable[[Lines], None], warn: Warn) -> None:
        self._name, self._warn = name, warn
        self._lines: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, args=[consume], daemon=True)
        self._thread.start()

    def send(self, line: dict[str, Any]) -> None:
        if self._thread.is_alive():
            self._lines.put(_numbers(line))

    def close(self) -> None:
        self._lines.put(None)
        self._thread.join(_PATIENCE_SECONDS)
        if self._thread.is_alive():
            self._warn(f"{self._name} has not finished; metrics.jsonl has every step")

    def _run(self, consume: Callable[[Lines], None]) -> None:
        try:
            consume(iter(self._lines.get, None))
        except Exception as error:
            self._warn(f"{self._name} failed, and training goes on without it: {first_line(error)}")


def _numbers(line: dict[Any, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in line.items():
        if isinstance(value, dict | list):
            flat |= _numbers(
                value if isinstance(value, dict) else dict(enumerate(value)), f"{prefix}{key}/"
            )
        elif isinstance(value, int | float):
            flat[f"{prefix}{key}"] = value
    return flat


def start_trackers(config: Config, done: int, console: Console) -> list[Tracker]:
    trackers, warn = [], console.warn
    if config.logging.tensorboard:
        if not importlib.util.find_spec("tensorboard"):
            raise LightronError(
                "logging.tensorboard: install it first, with `pip install tensorboard`."
            )
        trackers.append(
            Tracker("TensorBoard", lambda lines: _tensorboard(config, done, lines), warn)
        )
    if config.logging.wandb:
        trackers.append(Tracker("wandb", lambda lines: _wandb(config, lines, console), warn))
    return trackers


def _tensorboard(config: Config, done: int, lines: Lines) -> None:
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(
        local_folder(config.output_dir) / "tensorboard", purge_step=done + 1 if done else 0
    ) as writer:
        for line in lines:
            step = line.pop("step")
            for key, value in line.items():
                writer.add_scalar(key, value, step)


def _wandb(config: Config, lines: Lines, console: Console) -> None:
    import wandb

    options = config.logging.wandb
    memo = local_folder(config.output_dir) / "wandb-id"
    assert options
    if not memo.exists():  # one id for all launches makes them one run
        memo.write_text(secrets.token_hex(8))

    def start(mode: Any) -> Any:
        return wandb.init(
            project=options.project,
            entity=options.entity,
            name=options.name or Path(str(config.output_dir)).resolve().name,
            id=memo.read_text().strip(),
            resume="allow" if mode == "online" else None,
            mode=mode,
            dir=local_folder(config.output_dir),
            config=config.model_dump(mode="json"),
            allow_val_change=True,
            settings=wandb.Settings(silent=True, console="off", init_timeout=15),
        )

    mode = options.mode or os.environ.get("WANDB_MODE") or "online"
    try:
        if mode == "online" and not _has_login():
            raise LightronError("there is no login")
        run = start(mode)
    except (LightronError, wandb.Error) as error:
        console.warn(f"wandb: {first_line(error)}. Logging offline")
        run = start("offline")
    if run.offline:
        console.say(f"wandb: offline; upload it with `wandb sync {Path(run.dir).parent}`")
    elif run.url:
        console.say(f"wandb: {run.url}")
    # Against a metric of our own, since wandb's own counter cannot go back to a checkpoint.
    run.define_metric("*", step_metric="step")
    for line in lines:
        run.log(line)
    run.finish()


def _has_login() -> bool:
    """Looked up here, because wandb would ask for one on the terminal and wait."""
    import wandb

    # The server's address may also come from the settings file that `wandb login --host` writes.
    settings = wandb.setup().settings
    if settings.api_key or any(map(os.environ.get, ("WANDB_API_KEY", "WANDB_IDENTITY_TOKEN_FILE"))):
        return True
    try:
        logins = netrc.netrc(Path(os.environ.get("NETRC") or "~/.netrc").expanduser())
    except (OSError, netrc.NetrcParseError):
        return False
    return bool(logins.authenticators(urlsplit(settings.base_url).netloc))  # with its port
