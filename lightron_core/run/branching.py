"""A run that goes on from another's checkpoint, with its optimizer and its position in the data."""

import shutil
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import yaml

from lightron_core.checkpoint.folder import Checkpoint, CheckpointFolder, reading_checkpoint
from lightron_core.checkpoint.locations import MANIFEST, link_or_copy, sync
from lightron_core.config import Config
from lightron_core.config.loading import to_config
from lightron_core.config.yaml_reader import Document
from lightron_core.data.corpus import Corpus
from lightron_core.engine.stack import Stack, changes_model
from lightron_core.errors import LightronError
from lightron_core.loading.source import ModelSource
from lightron_core.loading.weights import FirstWeights
from lightron_core.remote import is_url
from lightron_core.run import identity
from lightron_core.run.metrics import as_line, read_metrics
from lightron_core.run.preflight import dry_run
from lightron_core.run.resuming import hub_of_run, resolve_run_model
from lightron_core.run.same_run import check_same_run
from lightron_core.run.second_model import resolve_second

CONFIG = "config.yaml"


def branch(source: Path, target: Path, overrides: Sequence[str] = ()) -> int:
    """Fill `target` with the checkpoint, its metrics and config.yaml. Returns its step."""
    if target.is_file() or any(target.rglob("*")):
        raise LightronError(f"{target} exists already. Name a new or empty folder.")
    with reading_checkpoint(source) as checkpoint:
        if not checkpoint:
            raise LightronError(f"{source} is no checkpoint, and no run folder with checkpoints.")
        step = checkpoint.manifest["step"]
        values = deepcopy(checkpoint.manifest["config"])  # overrides change it in place
        config = to_config(Document(values | {"output_dir": str(target)}), str(source), overrides)
        if str(config.output_dir) != str(target):
            raise LightronError(f"command line: output_dir: a branch's is its folder, {target}.")
        _check_that_it_resumes(checkpoint, config)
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


def _check_that_it_resumes(checkpoint: Checkpoint, config: Config) -> None:
    """As `train` will. The model and the data are opened only if their keys have changed."""
    manifest = checkpoint.manifest
    before = to_config(Document(manifest["config"]), str(checkpoint.path), ())
    now = {"teacher_config": None} | manifest["identity"] | identity.of_method(config)
    changed = {key for key in Config.model_fields if getattr(before, key) != getattr(config, key)}
    data = None
    # A checkpoint may be a stranger's, so code that it names is left for `train` to run.
    if not names_code(config):
        now |= identity.of_plugins(Stack(config.plugins))
        # The old folder stands in for the run, whose own copy serves if the model has gone.
        run = config.changed(output_dir=before.output_dir)
        source = cache(partial(resolve_run_model, run, hub_of_run(manifest)))
        if changed & {"dataset", "eval", "phases"} and config.dataset.is_given:
            now |= identity.of_data(data := Corpus(config, source()).facts)
        if changed & {"model", "objective"}:
            now |= _models_identity(checkpoint, run, source())
    try:
        check_same_run(checkpoint, config, now, data, warn=lambda _: None)
    except LightronError as error:
        cause = str(error).partition("\n")[2].replace(str(config.output_dir), str(checkpoint.path))
        raise LightronError(
            f"this branch could not go on from {checkpoint.path}:\n{cause}"
        ) from None


def names_code(config: Config) -> bool:
    """Whether building its model or reading its data would run code that is not installed."""
    choices: tuple[Any, ...] = (
        *config.plugins,
        *(config.kernels or ()),
        config.objective,
        config.optimizer,
        config.model.family,
    )
    sources = (s for phase in config.by_phase().values() for s in phase.dataset.sources)
    choices += tuple(choice for each in sources for choice in (each.source, each.form))
    return config.model.trust_remote_code or any(":" in each.name for each in choices if each)


def _models_identity(
    checkpoint: Checkpoint, config: Config, source: ModelSource
) -> identity.Identity:
    alone = config.changed(plugins=Stack(config.plugins).choices(changes_model), mesh_order=None)
    trainer = dry_run(alone, source, 1).trainer
    frozen = checkpoint.manifest["config"]["model"].get("frozen", [])
    before = alone.changed(model={"frozen": frozen})
    earlier = dry_run(before, replace(source, options=before.model), 1).ctx.ledger
    was_frozen = {entry.name for entry in earlier if not entry.trainable}
    if names := [e.name for e in trainer.ctx.ledger if e.trainable and e.name in was_frozen]:
        raise LightronError(
            f"model.frozen: {names[0]} has no optimizer state in {checkpoint.path}. To train it, "
            f"start a new run with `model.name: {checkpoint.path}`."
        )
    other, teacher = resolve_second(trainer, source), None
    if other and other is not source:
        second = dry_run(alone.changed(plugins=[]), other, 1)
        teacher = FirstWeights(other, second.model, second.ctx)
    own = FirstWeights(source, trainer.model, trainer.ctx)
    return identity.of_model(own) | identity.of_teacher(teacher)


def _copy(checkpoint: Checkpoint, folder: CheckpointFolder) -> None:
    step = checkpoint.manifest["step"]
    for name in [*checkpoint.manifest["files"], MANIFEST]:
        file = folder.location.workplace(step) / name
        file.parent.mkdir(parents=True, exist_ok=True)
        # The manifest is not linked, since readers of each checkpoint lock their own.
        _fetch(checkpoint.file(name), file, may_link=name != MANIFEST)
        if name != MANIFEST:
            folder.location.hand_in(step, [name])
    folder.location.publish(step)


def _fetch(source: Any, target: Path, may_link: bool) -> None:
    if is_url(source):
        source.download(target)
    elif may_link:
        link_or_copy(source, target)
    else:
        shutil.copyfile(source, target)
    sync(target)
