"""A plan: one rank of each pipeline stage rehearsed, and what follows for a described machine."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from lightron_core.config import Config
from lightron_core.config.phases import PhaseSchedule, in_steps
from lightron_core.data.opening import LONG_ROW, short_documents, training_sources
from lightron_core.data.stream.source import StreamedSource
from lightron_core.engine.mesh import Mesh
from lightron_core.errors import LightronError
from lightron_core.loading.hub import is_hub_name
from lightron_core.loading.source import ModelSource, resolve_model
from lightron_core.model.decoder import Decoder
from lightron_core.model.objective import make_objective
from lightron_core.plan.machines import Machine
from lightron_core.plan.rehearsal import Figures, Route, rehearse
from lightron_core.plan.timing import Timing, Transfer, step_timing
from lightron_core.remote import is_url
from lightron_core.run.capacity import check_batch
from lightron_core.run.preflight import dry_run

# Of a device's memory, for the CUDA context, NCCL's buffers and the allocator's gaps.
RESERVE = 0.08


def for_planning(config: Config) -> Config:
    """The phase whose passes are largest. `auto` means a GPU's precision, unless on CPUs."""
    config = max(
        reversed(config.by_phase().values()),
        key=lambda phase: phase.training.seq_length * phase.training.micro_batch_size,
    )
    on_gpus = config.training.precision == "auto" and config.training.device != "cpu"
    return config.changed(training={"precision": "bf16"}) if on_gpus else config


def _tokens_of_run(config: Config) -> int | None:
    """None for a length in epochs, which depends on the data."""
    if config.training.epochs:
        return None
    schedule = PhaseSchedule(config)
    end = in_steps(config).training.total_steps + 1
    borders = itertools.pairwise(min(step, end) for step in (*schedule.starts, end))
    sizes = (
        each.training.global_batch_size * each.training.seq_length for each in schedule.configs
    )
    return sum(size * (stop - start) for size, (start, stop) in zip(sizes, borders, strict=True))


def _slow_gathers(timing: Timing, gathered: set[str], micro_batches: int) -> Iterator[str]:
    """Of the axes over which weights are gathered, one whose traffic compute cannot hide."""
    seconds = sum(timing.state_by_axis[axis] for axis in gathered)
    if seconds > timing.compute:
        axis = max(gathered, key=timing.state_by_axis.__getitem__)
        again = f" in its {micro_batches} micro-batches" if micro_batches > 1 else ""
        yield (
            f"{axis} moves weights and gradients for {seconds:.2g} s a step{again}, and compute "
            f"takes {timing.compute:.2g} s. Keep the weights gathered through a step, give each "
            "rank more tokens, or shard over fewer machines"
        )


def _short_documents(config: Config, source: ModelSource) -> Iterator[str]:
    """Judged by the first records, if the data is here."""
    if config.dataset.cross_document or config.training.seq_length < LONG_ROW:
        return
    lengths = []
    for place, options in training_sources(config).items():
        names = options.name if isinstance(options.name, list) else [options.name]
        if all(name and not is_hub_name(name) and not is_url(name) for name in names):
            with suppress(LightronError):
                stream = StreamedSource(options, config, source, make_objective(config), place)
                lengths.append(stream.facts["document_length"])
    if not lengths:
        yield (
            "this takes each row to be one document, and the data was not read. If its documents "
            "are short, long rows teach no long context; `lightron prepare` checks that"
        )
    elif warning := short_documents(max(lengths), config.training.seq_length):
        yield warning


def _transfer(route: Route, size: int, mesh: Mesh, machine: Machine) -> Transfer:
    """Activations that travel between rows are those of a plugin without an axis, such as `ep`."""
    first, last = route.ranks[0], route.ranks[-1]
    axis = route.axis
    for name, axes in mesh.folded.items():
        spans_rows = any(each.splits == "rows" and each.size > 1 for each in axes)
        is_its_group = mesh.ranks(axes) == [rank - first for rank in route.ranks]
        if route.purpose == "activation" and spans_rows and is_its_group:
            axis = name
    return Transfer(size, first // machine.devices != last // machine.devices, route.purpose, axis)


def make_plan(config: Config, ranks: int, machine: Machine) -> dict[str, Any]:
    run_tokens = _tokens_of_run(config)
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

    tokens = training.global_batch_size * training.seq_length
    flops = trainer.model.flops_per_token(training.seq_length) * tokens / ranks
    timings = []
    for stage in stages:
        transfers = [
            _transfer(route, size, ctx.mesh, machine) for route, size in stage.traffic.items()
        ]
        timings.append(step_timing(flops * ctx.work_factor, ctx.idle_share, transfers, machine))
    timing = max(timings, key=lambda each: each.seconds)
    routes = [route for stage in stages for route in stage.traffic]
    gathered = {route.axis for route in routes if route.purpose == "parameter"}
    warnings = [*_slow_gathers(timing, gathered, micro_batches), *_short_documents(config, source)]
    folded = {name: [a for a in axes if a.size > 1] for name, axes in ctx.mesh.folded.items()}
    spans = {name: [axis] for name, axis in ctx.mesh.axes.items()} | folded
    peak = max(stage.peak for stage in stages)
    return {
        "ranks": ranks,
        "parameters": sum(math.prod(entry.shape) for entry in ctx.ledger),
        "seq_length": training.seq_length,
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
        "peak_memory": peak,
        "device_memory": machine.memory,
        "fits": peak <= machine.memory * (1 - RESERVE),
        "estimated_step_seconds": timing.seconds,
        "estimated_tokens_per_second": tokens / timing.seconds,
        "estimated_mfu": flops / timing.seconds / (machine.tflops * 1e12),
        "estimated_run_seconds": timing.seconds * run_tokens / tokens if run_tokens else None,
        "bound_by": timing.bound_by,
        "seconds_by_axis": dict(timing.by_axis),
        "warnings": warnings,
    }


def _describe(rank: int, figures: Figures) -> dict[str, Any]:
    by_axis: Counter[str] = Counter()
    by_purpose: Counter[str] = Counter()
    for route, size in figures.traffic.items():
        by_axis[route.axis] += size
        by_purpose[route.purpose] += size
    state = {name: getattr(figures, name) for name in ("weights", "gradients", "optimizer")}
    on_host = {"host": figures.on_host} if figures.on_host else {}
    rest = max(0, figures.peak - sum(state.values()))
    return {
        "rank": rank,
        "memory": state | {"activations": rest, "peak": figures.peak} | on_host,
        "bytes_by_axis": dict(by_axis),
        "bytes_by_purpose": dict(by_purpose),
    }
