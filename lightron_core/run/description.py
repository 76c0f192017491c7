"""What a run says of itself when it starts."""

import math
from collections.abc import Iterator
from typing import Any

from lightron_core.config.phases import PhaseSchedule
from lightron_core.config.schema import Config
from lightron_core.config.training import TrainingOptions
from lightron_core.console import fact_in_words
from lightron_core.engine.context import Context
from lightron_core.engine.plugin import Summary
from lightron_core.errors import counted
from lightron_core.loading.hub import Hub
from lightron_core.loading.source import ModelSource
from lightron_core.run.model_files import may_lengthen
from lightron_core.run.models import RankModels
from lightron_core.run.reading import RankData
from lightron_core.run.tasks import resolved_rollouts


def describe(
    config: Config, models: RankModels, data: RankData, summary: Summary, done: int
) -> list[tuple[str, str]]:
    """Labels and texts."""
    ctx = models.trainer.ctx
    sizes = [(math.prod(entry.shape), entry.trainable) for entry in ctx.ledger]
    total = sum(n for n, _ in sizes)
    trained = sum(n for n, trainable in sizes if trainable)
    model = [config.model.name, models.source.config.model_type, f"{total:,} parameters"]
    model.append(f"{trained:,} trained" if trained < total else None)
    model.append("pretrained" if config.model.pretrained else "random weights")
    dtype = str(ctx.dtype).removeprefix("torch.")
    others = [p.name for p in ctx.stack.plugins if p.name not in (*ctx.mesh.axes, *ctx.mesh.folded)]
    ranks = f"{counted(ctx.mesh.size, 'rank')} on {ctx.device.type} in {dtype}"
    batch = describe_batch(ctx, data.schedule.at(done + 1).training)
    method = [] if config.rollouts is None else ["rollouts"]
    method += [config.objective.name, config.optimizer.name]
    start = f", resuming after step {done}" if done else ""
    return [
        ("mesh", ", ".join([ctx.mesh.layout.describe(), *others, ranks])),
        *[("", f"{name}: {fact_in_words(value)}") for name, value in summary.facts.items()],
        ("model", ", ".join(filter(None, model))),
        *[("", note) for note in models.first_weights.notes],
        *[("data", line) for line in data.facts.summary],
        ("step", f"{batch}; {', '.join(method)}"),
        ("run", f"{config.output_dir}{start}"),
    ]


def describe_batch(ctx: Context, training: TrainingOptions) -> str:
    rows, size = training.global_batch_size, training.micro_batch_size
    micro_batches = counted(ctx.count_micro_batches(rows, size), "micro-batch")
    return f"{counted(rows, 'row')} of {training.seq_length}, {micro_batches} a rank"


def warnings_of_length(
    schedule: PhaseSchedule, total_steps: int, source: ModelSource
) -> Iterator[str]:
    if late := [start for start in schedule.starts if start > total_steps]:
        yield f"the run ends before the phase from step {late[0]:,} begins"
    if may_lengthen(source, schedule.longest_row) is False:
        yield (
            "training.seq_length is more than the model's max_position_embeddings, which an "
            "export keeps, since its RoPE depends on it"
        )


def resolved_config(config: Config, hub: Hub) -> dict[str, Any]:
    """The config with its defaults, and with commits for the revisions of hub names."""
    values = config.model_dump(mode="json")
    values["rollouts"] = resolved_rollouts(config.rollouts)
    data = values["dataset"]["mixture"] or [values["dataset"]]
    for kind, section in (("models", values["model"]), *(("datasets", each) for each in data)):
        section["revision"] = hub.pinned(kind, section["name"], section["revision"])
    return values
