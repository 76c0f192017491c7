"""Chooses the checkpoint to resume from, and refuses one that belongs to a different run."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from lightron_core.checkpoint.folder import Checkpoint, CheckpointFolder, Damaged, checkpoint_in
from lightron_core.checkpoint.storage import Reader
from lightron_core.config import Config
from lightron_core.config.training import TrainingOptions
from lightron_core.engine.rates import learning_rate
from lightron_core.errors import LightronError
from lightron_core.loading.hub import Hub
from lightron_core.loading.source import ModelSource, resolve_model
from lightron_core.run.world import World

TOKEN_RULES = 2
"""Counts the changes in how records become tokens. Release 0.1 had the first rules."""

_TUNABLE = (
    *("learning_rate", "lr_schedule", "warmup_steps", "final_lr_ratio", "decay_fraction"),
    *("betas", "eps", "weight_decay", "max_grad_norm", "precision"),
    *("parameter_groups", "skip_spikes"),
)
_CONFIG_KEYS = {"dataset.holdout": "eval.holdout"}


def differences(old: Any, new: Any, path: str = "") -> Iterator[tuple[str, Any, Any]]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            yield from differences(old.get(key), new.get(key), f"{path}.{key}".lstrip("."))
    elif old != new:
        yield path, old, new


def _has_same_section(checkpoint: Checkpoint, config: Config, name: str) -> bool:
    """Keys that the checkpoint's release did not have yet are not compared."""
    stored = checkpoint.manifest["config"][name]
    now = config.model_dump(mode="json")[name]
    return all(now.get(key) == value for key, value in stored.items() if key != "revision")


def newest_manifest(config: Config) -> dict[str, Any]:
    checkpoints = CheckpointFolder(config.output_dir).newest_first()
    return next((each.manifest for each in checkpoints if each.stated_step is not None), {})


def hub_of_run(config: Config) -> Hub:
    """It keeps to the commits that the run began with."""
    commits = newest_manifest(config).get("commits")
    return Hub(commits if isinstance(commits, dict) else None)


def resolve_run_model(config: Config, hub: Hub) -> ModelSource:
    """The config's model or, if that has gone since the run began, the run's own copy of it."""
    began = newest_manifest(config).get("identity", {}).get("model", {}).get("config", {})
    vocab_size = (began.get("text_config") or began).get("vocab_size")
    try:
        return resolve_model(config.model, hub, vocab_size)
    except LightronError:
        with suppress(LightronError):
            own = checkpoint_in(config.output_dir)
            if own and _has_same_section(own, config, "model"):
                copy = config.model.model_copy(update={"name": str(own.path), "revision": None})
                return resolve_model(copy, hub, vocab_size)
        raise


def find_checkpoint(
    world: World,
    config: Config,
    identity: dict[str, Any],
    revised: list[bool],
    warn: Callable[[str], None],
    tidy: bool,
) -> Reader | None:
    """The newest sound checkpoint, or None for a new run. With `tidy`, damaged ones are moved."""
    folder = CheckpointFolder(config.output_dir)
    candidates, had_damaged = world.gather((folder.newest_first(), folder.place.has_damaged()))[0]
    damaged: dict[Checkpoint, str] = {}
    for checkpoint in candidates:
        with world.watchdog.long_task():
            own_fault = _fault(checkpoint, world)
        if fault := next(filter(None, world.gather(own_fault)), None):
            damaged[checkpoint] = fault
            continue
        _check_same_run(checkpoint, config, identity, revised, warn)
        _warn_of_other_updates(checkpoint, config, warn)
        for other, fault in damaged.items():
            if tidy and world.rank == 0:
                fault += f" It is set aside as {folder.set_aside(other)}."
            warn(fault)
        return Reader(checkpoint, checked=True)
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


def _check_same_run(
    checkpoint: Checkpoint,
    config: Config,
    identity: dict[str, Any],
    revised: list[bool],
    warn: Callable[[str], None],
) -> None:
    manifest = checkpoint.manifest
    defaults = {kind: Config.model_fields[kind].default.name for kind in ("objective", "optimizer")}
    stored = defaults | manifest["identity"]
    if not (stored["dataset"] and identity["dataset"]):  # a program passed one side's examples
        stored |= {key: identity[key] for key in ("dataset", "training", "phases")}
    stored, identity = _up_to(manifest["step"], stored), _up_to(manifest["step"], identity)
    changes = {
        path: f"  {_CONFIG_KEYS.get(path, path)}: was {old!r:.100}, is now {new!r:.100}"
        for path, old, new in differences(stored, _known_to(stored, identity))
    }
    if "model.first_weights" in changes and _has_same_section(checkpoint, config, "model"):
        del changes["model.first_weights"]
        warn(f"{config.model.name} no longer has this run's first weights; resuming needs none")
    if "dataset.tokens" in changes and _only_corrected(checkpoint, config, identity, revised):
        del changes["dataset.tokens"]
        warn(
            "this release corrects which tokens of this data are learned, so the rows differ from "
            f"those of the steps up to {manifest['step']}. The run goes on with the corrected ones"
        )
    if changes:
        raise LightronError(
            "\n".join(
                [
                    f"{config.output_dir} holds a different run, at step {manifest['step']}:",
                    *changes.values(),
                    "Undo the change to resume it, or choose a new output_dir. To change the data "
                    "or the batch from here on, add it to `phases`. To start a new run from these "
                    f"weights, set `model.name: {config.output_dir}`.",
                ]
            )
        )


def _up_to(step: int, identity: dict[str, Any]) -> dict[str, Any]:
    """`identity` without the phases that have not begun yet, since those may change."""
    phases = identity.get("phases", {}).items()
    return identity | {"phases": {f"from step {n}": each for n, each in phases if int(n) <= step}}


def _known_to(stored: dict[str, Any], identity: dict[str, Any]) -> dict[str, Any]:
    """`identity` without what differs only because a library or a plugin has gained a key."""

    def shared(old: Any, new: Any) -> Any:
        if not (isinstance(old, dict) and isinstance(new, dict)):
            return new
        return {key: shared(value, new.get(key, value)) for key, value in old.items()}

    model = identity["model"] | {
        "config": shared(stored["model"]["config"], identity["model"]["config"])
    }
    plugins = {
        name: shared(stored["plugins"].get(name), options)
        for name, options in identity["plugins"].items()
    }
    return identity | {"model": model, "plugins": plugins}


def _only_corrected(
    checkpoint: Checkpoint, config: Config, identity: dict[str, Any], revised: list[bool]
) -> bool:
    """Whether newer rules, rather than other data, can explain why the tokens differ."""
    before = checkpoint.manifest["identity"]["dataset"].get("tokens", [])
    now = identity["dataset"]["tokens"]
    if checkpoint.manifest.get("token_rules", 1) == TOKEN_RULES or len(before) != len(now):
        return False
    is_same_config = _has_same_section(checkpoint, config, "dataset")
    # A source's hash has eight digits each for the ids, the examples' ends and the labels.
    return all(
        old[:16] == new[:16] or (is_same_config and may_differ)
        for old, new, may_differ in zip(before, now, revised, strict=True)
    )


def _warn_of_other_updates(
    checkpoint: Checkpoint, config: Config, warn: Callable[[str], None]
) -> None:
    manifest = checkpoint.manifest
    if manifest["step"] >= config.training.total_steps:
        return
    now = config.training.model_dump(mode="json", include=set(_TUNABLE))
    stored = TrainingOptions().model_dump(mode="json") | manifest["config"]["training"]
    before = {key: stored[key] for key in now}
    for key, old, new in differences(before, now):
        warn(f"training.{key} was {old} and is {new} from here on")
    for kind in ("objective", "optimizer"):
        new = getattr(config, kind).model_dump()
        if (old := manifest["config"].get(kind, new)) != new:
            warn(f"{kind} was {old} and is {new} from here on")
    step = manifest["step"]
    total = manifest["config"]["training"].get("total_steps")
    if isinstance(total, int) and total != config.training.total_steps:
        shorter = config.training.model_copy(update={"total_steps": total})
        planned = learning_rate(shorter, min(step + 1, total))
        if not math.isclose(planned, rate := learning_rate(config.training, step + 1)):
            warn(
                f"training.total_steps was {total} and is {config.training.total_steps}, which "
                f"moves the learning rate of step {step + 1} from {planned:.2e} to {rate:.2e}"
            )
