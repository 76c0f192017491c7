"""Chooses the checkpoint to resume from, and finds the model that its run began with."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from lightron_core.checkpoint.folder import Checkpoint, CheckpointFolder, Damaged, checkpoint_in
from lightron_core.checkpoint.storage import Reader
from lightron_core.config import Config
from lightron_core.config.training import merged_steps
from lightron_core.data.opening import CorpusFacts
from lightron_core.errors import LightronError
from lightron_core.loading.hub import Hub
from lightron_core.loading.source import ModelSource, resolve_model
from lightron_core.run.same_run import (
    check_same_run,
    has_same_section,
    other_skips,
    warn_of_other_updates,
)
from lightron_core.run.world import World


def newest_manifest(config: Config) -> dict[str, Any]:
    checkpoints = CheckpointFolder(config.output_dir).newest_first()
    return next((each.manifest for each in checkpoints if each.stated_step is not None), {})


def hub_of_run(manifest: dict[str, Any]) -> Hub:
    """It keeps to the commits that the run began with."""
    commits = manifest.get("commits")
    return Hub(commits if isinstance(commits, dict) else None)


def resolve_run_model(
    config: Config, hub: Hub | None = None, manifest: dict[str, Any] | None = None
) -> ModelSource:
    """The config's model or, if that has gone since the run began, the run's own copy of it."""
    manifest = newest_manifest(config) if manifest is None else manifest
    hub = hub or hub_of_run(manifest)
    began = manifest["identity"]["model"]["config"] if manifest else {}
    vocab_size = (began.get("text_config") or began).get("vocab_size")
    try:
        return resolve_model(config.model, hub, vocab_size, manifest)
    except LightronError:
        with suppress(LightronError):
            own = checkpoint_in(config.output_dir)
            if own and has_same_section(own, config, "model"):
                copy = config.model.model_copy(update={"name": str(own.path), "revision": None})
                return resolve_model(copy, hub, vocab_size, manifest)
        raise


def find_checkpoint(
    world: World,
    config: Config,
    identity: dict[str, Any],
    data: CorpusFacts | None,
    warn: Callable[[str], None],
    tidy: bool,
) -> Reader | None:
    """The newest sound checkpoint, or None for a new run.

    With `tidy`, it moves the damaged ones aside, and those past a step that is now to be skipped.
    """
    folder = CheckpointFolder(config.output_dir)
    candidates, had_damaged = world.gather((folder.newest_first(), folder.location.has_damaged()))[
        0
    ]
    damaged: dict[Checkpoint, str] = {}
    abandoned: list[Checkpoint] = []
    for checkpoint in candidates:
        with world.watchdog.long_task():
            own_fault = _fault(checkpoint, world)
        if fault := next(filter(None, world.gather(own_fault)), None):
            damaged[checkpoint] = fault
            continue
        if tidy and _skips_more(checkpoint, config):
            abandoned.append(checkpoint)
            continue
        check_same_run(checkpoint, config, identity, data, warn)
        warn_of_other_updates(checkpoint, config, warn)
        if abandoned and world.rank == 0:
            with world.watchdog.long_task():  # an object store copies them
                moved = [folder.set_aside(each, "abandoned").name for each in abandoned]
            warn(
                f"training.skip_steps has new steps, so the run goes back to step "
                f"{checkpoint.stated_step}. Later checkpoints are kept as {', '.join(moved)}"
            )
        for other, fault in damaged.items():
            if tidy and world.rank == 0:
                fault += f" It is set aside as {folder.set_aside(other)}."
            warn(fault)
        return Reader(checkpoint, checked=True)
    if abandoned:
        before, now = other_skips(oldest := abandoned[-1], config)["training.skip_steps"]
        raise LightronError(
            f"training.skip_steps: the run has no checkpoint to go back to. Its oldest, of step "
            f"{oldest.stated_step}, has skipped {before}, and the config asks for {now}. Undo the "
            "change, or start over in a new output_dir."
        )
    if damaged or had_damaged:
        advice = (
            f"{folder.path} has no sound checkpoint, and this run will not start over by itself. "
            "Restore one from a backup, or choose a new output_dir."
        )
        raise LightronError("\n".join([*damaged.values(), advice]))
    return None


def _fault(checkpoint: Checkpoint, world: World) -> str | None:
    """What is wrong with this rank's share of the files."""
    try:
        checkpoint.check(sorted(checkpoint.manifest["files"])[world.rank :: world.size])
        if world.rank == 0:
            Reader(checkpoint, checked=True).read_metadata()
    except Damaged as error:
        return str(error)
    return None


def _skips_more(checkpoint: Checkpoint, config: Config) -> bool:
    """A config that lacks a stored skip may have forgotten it, and is refused instead."""
    step, now = checkpoint.manifest["step"], config.training.skip_steps
    before = checkpoint.manifest["config"]["training"]["skip_steps"]
    return (
        merged_steps(before, step) != merged_steps(now, step) == merged_steps([*before, *now], step)
    )
