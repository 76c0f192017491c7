"""A plan: one rank of each pipeline stage rehearsed, and what follows for a described machine."""

import itertools
import math
from collections import Counter
from typing import Any

from lightron_core.config import Config
from lightron_core.errors import LightronError
from lightron_core.loading.source import resolve_model
from lightron_core.model.decoder import Decoder
from lightron_core.plan.machines import Machine
from lightron_core.plan.rehearsal import Figures, rehearse
from lightron_core.run.capacity import check_batch
from lightron_core.run.preflight import dry_run

# Of a device's memory, for the CUDA context, NCCL's buffers and the allocator's gaps.
RESERVE = 0.08


def step_seconds(
    flops: float, idle: float, transfers: list[tuple[float, bool, str]], machine: Machine
) -> float:
    """An estimate. Weights and gradients travel during compute; activations hold it up."""
    compute = flops / (machine.tflops * 1e12 * machine.efficiency)
    seconds: dict[bool, float] = {True: 0.0, False: 0.0}
    for size, crosses, purpose in transfers:
        seconds[purpose in ("gradient", "parameter")] += size / machine.bytes_per_second(crosses)
    # A tenth of what could overlap does not: the first layer's weights, the last one's gradients.
    return max((compute + seconds[False]) / (1 - idle), seconds[True]) + seconds[True] / 10


def for_planning(config: Config) -> Config:
    """`auto` means a GPU's precision, unless the config says that it runs on CPUs."""
    training = config.training
    on_gpus = training.precision == "auto" and training.device != "cpu"
    return config.changed(training={"precision": "bf16"}) if on_gpus else config


def make_plan(config: Config, ranks: int, machine: Machine) -> dict[str, Any]:
    config = for_planning(config)
    check_batch(config, ranks, 1, config.training.seq_length)  # one rank's rows are really made
    source = resolve_model(config.model)
    trainer = dry_run(config, source, ranks)
    ctx, training = trainer.ctx, config.training
    layer_axes = ctx.mesh.splitting("layers")
    firsts = [sum(each) for each in itertools.product(*(a.peers(0) for a in layer_axes))]
    micro_batches = ctx.count_micro_batches(training.global_batch_size)
    headers: dict[int, Any] = {}
    try:
        stages = [rehearse(config, source, rank, ranks, headers) for rank in firsts]
    except RuntimeError as error:
        if isinstance(trainer.model, Decoder):
            raise
        raise LightronError(
            f"this {source.config.model_type} does not run on fake tensors."
        ) from error

    def crosses(group: tuple[int, ...]) -> bool:
        return group[0] // machine.devices != group[-1] // machine.devices

    tokens = training.global_batch_size * training.seq_length
    flops = trainer.model.flops_per_token(training.seq_length) * tokens / ranks
    seconds = max(
        step_seconds(
            flops * ctx.work_factor,
            ctx.idle_share,
            [
                (size, crosses(stage.groups[axis]), purpose)
                for (axis, purpose), size in stage.traffic.items()
            ],
            machine,
        )
        for stage in stages
    )
    folded = {name: [a for a in axes if a.size > 1] for name, axes in ctx.mesh.folded.items()}
    spans = {name: [axis] for name, axis in ctx.mesh.axes.items()} | folded
    return {
        "ranks": ranks,
        "parameters": sum(math.prod(entry.shape) for entry in ctx.ledger),
        "micro_batches": micro_batches,
        "mesh": [
            {
                "axis": name,
                "size": math.prod(axis.size for axis in axes),
                "crosses_machines": any(
                    a.size > 1 and machine.is_crossed_by(a.stride * a.size, ranks) for a in axes
                ),
                "folded_into": [axis.name for axis in axes if name in folded],
            }
            for name, axes in spans.items()
        ],
        "facts": ctx.facts,
        "idle_share": ctx.idle_share,
        "stages": [_describe(rank, stage) for rank, stage in zip(firsts, stages, strict=True)],
        "peak_memory": (peak := max(stage.peak for stage in stages)),
        "device_memory": machine.memory,
        "fits": peak <= machine.memory * (1 - RESERVE),
        "estimated_step_seconds": seconds,
    }


def _describe(rank: int, figures: Figures) -> dict[str, Any]:
    by_axis: Counter[str] = Counter()
    by_purpose: Counter[str] = Counter()
    for (axis, purpose), size in figures.traffic.items():
        by_axis[axis] += size
        by_purpose[purpose] += size
    state = {name: getattr(figures, name) for name in ("weights", "gradients", "optimizer")}
    on_host = {"host": figures.on_host} if figures.on_host else {}
    rest = max(0, figures.peak - sum(state.values()))
    return {
        "rank": rank,
        "memory": state | {"activations": rest, "peak": figures.peak} | on_host,
        "bytes_by_axis": dict(by_axis),
        "bytes_by_purpose": dict(by_purpose),
    }
