"""A run that goes on from another's checkpoint, with its optimizer and its place in the data."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from lightron_core.checkpoint.folder import Checkpoint, CheckpointFolder, reading_checkpoint
from lightron_core.checkpoint.places import MANIFEST, link_or_copy, sync
from lightron_core.config.loading import to_config
from lightron_core.config.yaml_reader import Document
from lightron_core.errors import LightronError
from lightron_core.remote import is_url
from lightron_core.report.metrics import as_line, read_metrics

CONFIG = "config.yaml"


def branch(source: Path, target: Path, overrides: Sequence[str] = ()) -> int:
    """Fill `target` with the checkpoint, the metrics up to it and a config. Returns its step."""
    if target.is_file() or any(target.rglob("*")):
        raise LightronError(f"{target} exists already. Name a new or empty folder.")
    with reading_checkpoint(source) as checkpoint:
        if not checkpoint:
            raise LightronError(f"{source} is no checkpoint, and no run folder with checkpoints.")
        step = checkpoint.manifest["step"]
        values = checkpoint.manifest["config"]
        config = to_config(Document(values | {"output_dir": str(target)}), str(source), overrides)
        if str(config.output_dir) != str(target):
            raise LightronError(f"command line: output_dir: a branch's is its folder, {target}.")
        is_in_run = checkpoint.path.parent.name == "checkpoints"
        lines = read_metrics(checkpoint.path.parent.parent) if is_in_run else []
        metrics = "".join(as_line(line) for line in lines if line.get("step", 0) <= step)
        try:
            target.mkdir(parents=True, exist_ok=True)
            _copy(checkpoint, CheckpointFolder(target))
            (target / "metrics.jsonl").write_bytes(metrics.encode())
            # The config comes last: without its checkpoint, it would start over in silence.
            text = yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False)
            (target / CONFIG).write_bytes(text.encode())
        except OSError as error:
            raise LightronError(f"{target} cannot be written: {error.strerror}.") from None
    return int(step)


def _copy(checkpoint: Checkpoint, folder: CheckpointFolder) -> None:
    step = checkpoint.manifest["step"]
    for name in [*checkpoint.manifest["files"], MANIFEST]:
        file = folder.place.workplace(step) / name
        file.parent.mkdir(parents=True, exist_ok=True)
        # The manifest is not linked, since readers of each checkpoint lock their own.
        _fetch(checkpoint.file(name), file, may_link=name != MANIFEST)
        if name != MANIFEST:
            folder.place.hand_in(step, [name])
    folder.place.publish(step)


def _fetch(source: Any, target: Path, may_link: bool) -> None:
    if is_url(source):
        source.download(target)
    elif may_link:
        link_or_copy(source, target)
    else:
        shutil.copyfile(source, target)
    sync(target)
