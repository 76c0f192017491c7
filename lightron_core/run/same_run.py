"""Refuses a checkpoint of a different run, and warns of what a resume may change."""

import math
from collections.abc import Callable
from typing import Any

from lightron_core.checkpoint.folder import Checkpoint
from lightron_core.config import Config
from lightron_core.config.training import TrainingOptions, merged_steps
from lightron_core.data.opening import CorpusFacts
from lightron_core.data.tokens import differ_only_in_labels
from lightron_core.engine.rates import learning_rate
from lightron_core.errors import LightronError
from lightron_core.run.identity import Identity, changes_since, differences
from lightron_core.run.tasks import resolved_rollouts

BAD_RECORD = ".stopped-at-bad-record"
"""A file in `output_dir` with a step. A resume up to it accepts that a stream has been mended."""
_SCHEDULE = "lr_schedule", "warmup_steps", "final_lr_ratio", "decay_fraction"
_TUNABLE = (
    *("learning_rate", *_SCHEDULE),
    *("betas", "eps", "weight_decay", "max_grad_norm", "precision"),
    *("parameter_groups", "skip_spikes"),
)
_PICTURES_COUNT = "A picture that has changed counts as other data."
_CONFIG_KEYS = {"dataset.holdout": "eval.holdout"}


def check_same_run(
    checkpoint: Checkpoint,
    config: Config,
    identity: Identity,
    data: CorpusFacts | None,
    warn: Callable[[str], None],
) -> None:
    manifest = checkpoint.manifest
    changes = changes_since(manifest, identity) | other_skips(checkpoint, config)
    if "model.first_weights" in changes and has_same_section(checkpoint, config, "model"):
        del changes["model.first_weights"]
        warn(f"{config.model.name} no longer has this run's first weights; resuming needs none")
    for path in [path for path in changes if path.endswith("dataset.tokens")]:
        if data and (reason := _why_tokens_differ(checkpoint, config, data, *changes[path])):
            del changes[path]
            warn(reason)
    is_of_data = any(path.endswith("dataset.tokens") for path in changes)
    if changes:
        raise LightronError(
            "\n".join(
                [
                    f"{config.output_dir} holds a different run, at step {manifest['step']}:",
                    *(
                        f"  {_CONFIG_KEYS.get(path, path)}: was {old!r:.100}, is now {new!r:.100}"
                        for path, (old, new) in changes.items()
                    ),
                    *([_PICTURES_COUNT] if manifest["has_tower"] and is_of_data else []),
                    "Undo the change to resume it, or choose a new output_dir. To change the data "
                    "or the batch from here on, add it to `phases`. To start a new run from these "
                    f"weights, set `model.name: {config.output_dir}`.",
                ]
            )
        )


def has_same_section(checkpoint: Checkpoint, config: Config, name: str) -> bool:
    """Keys that the checkpoint's release did not have yet are not compared."""
    return _keeps(checkpoint.manifest["config"][name], config.model_dump(mode="json")[name])


def _keeps(stored: dict[str, Any], now: dict[str, Any]) -> bool:
    sources = stored.get("mixture", []), now.get("mixture", [])
    if len(sources[0]) != len(sources[1]) or not all(map(_keeps, *sources)):
        return False
    return all(
        now.get(k) == value for k, value in stored.items() if k not in ("revision", "mixture")
    )


def other_skips(checkpoint: Checkpoint, config: Config) -> dict[str, tuple[str, str]]:
    """As `changes_since`, for the steps that were skipped by name up to the checkpoint."""
    manifest = checkpoint.manifest
    before, now = (
        ", ".join(f"{a}-{b}" if a < b else str(a) for a, b in merged_steps(each, manifest["step"]))
        for each in (
            manifest["config"]["training"]["skip_steps"],
            config.training.skip_steps,
        )
    )
    return {} if before == now else {"training.skip_steps": (before or "none", now or "none")}


def _why_tokens_differ(
    checkpoint: Checkpoint, config: Config, data: CorpusFacts, before: Any, now: Any
) -> str | None:
    """A warning, if something other than new data explains the change. None if nothing does.

    `before` and `now` have a hash of each source's tokens.
    """
    manifest = checkpoint.manifest
    if not before or not now or len(before) != len(now):
        return None
    changed = [(old, new) for old, new in zip(before, now, strict=True) if old != new]
    is_same_config = has_same_section(checkpoint, config, "dataset")

    def follows_from_revision(old: str, new: str) -> bool:
        """Any revision may move the labels. It moves ids only where the form says that it does."""
        return differ_only_in_labels(old, new) or (is_same_config and new in data.revised)

    has_newer_forms = manifest["token_rules"] < data.revision
    if has_newer_forms and all(follows_from_revision(old, new) for old, new in changed):
        return (
            "this release corrects which tokens of this data are learned, so the rows differ from "
            f"those of the steps up to {manifest['step']}. The run goes on with the corrected ones"
        )
    are_streams = all(new in data.streams for _, new in changed)
    if is_same_config and are_streams and _stopped_at_bad_record(config, manifest["step"]):
        return (
            "the data has changed since the run stopped at a bad record, and is taken to be "
            "mended. If it is shuffled, this epoch may repeat or leave out some records"
        )
    return None


def _stopped_at_bad_record(config: Config, since: int) -> bool:
    try:
        return int((config.output_dir / BAD_RECORD).read_bytes()) >= since
    except (OSError, ValueError):
        return False


def warn_of_other_updates(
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
        if (old := manifest["config"][kind]) != new:
            warn(f"{kind} was {old} and is {new} from here on")
    earlier = resolved_rollouts(manifest["config"].get("rollouts"))
    for key, old, new in differences(earlier, resolved_rollouts(config.rollouts), "rollouts"):
        warn(f"{key} was {old} and is {new} from here on")
    step, total = manifest["step"], manifest["config"]["training"].get("total_steps")
    if isinstance(total, int) and total != config.training.total_steps:
        schedule = {key: stored[key] for key in _SCHEDULE}
        as_it_was = config.training.model_copy(update=schedule | {"total_steps": total})
        planned = learning_rate(as_it_was, min(step + 1, total))
        if not math.isclose(planned, rate := learning_rate(config.training, step + 1)):
            warn(
                f"training.total_steps was {total} and is {config.training.total_steps}, which "
                f"moves the learning rate of step {step + 1} from {planned:.2e} to {rate:.2e}"
            )
