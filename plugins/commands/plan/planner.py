"""A plan: one rank of each pipeline stage rehearsed, and what follows for a described machine."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

from lightron_core import Config
from lightron_core.api import LightronError, size_in_words
from lightron_core.api.family import Decoder
from lightron_core.api.parallel import Mesh
from lightron_core.api.sampling import rollouts_of
from lightron_core.api.tools import (
    ModelSource,
    PhaseSchedule,
    check_batch,
    dry_run,
    in_steps,
    resolve_model,
    sampled_document_lengths,
    short_documents,
)
from lightron_plugins.commands.plan.machines import Machine
from lightron_plugins.commands.plan.rehearsal import Route, Usage, rehearse
from lightron_plugins.commands.plan.sampling import plan_sampling, with_answers_as_rows
from lightron_plugins.commands.plan.timing import Timing, Transfer, step_timing

# Of a device's memory, for the CUDA context, NCCL's buffers and the allocator's gaps.
RESERVE = 0.08


def for_planning(config: Config) -> Config:
    """The phase whose passes are largest. `auto` means a GPU's precision, unless on CPUs."""
    config = max(
        reversed(config.by_phase().values()),
        key=lambda phase: phase.training.seq_length * phase.training.micro_batch_size,
    )
    config = with_answers_as_rows(config)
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
    if config.dataset.cross_document or not short_documents(1, config.training.seq_length):
        return
    lengths = sampled_document_lengths(config, source)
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
    rollouts = rollouts_of(config)
    answers = rollouts.options.group_size * config.training.global_batch_size if rollouts else 0
    run_tokens = None if rollouts else _tokens_of_run(config)
    config = for_planning(config)
    rows, length = config.training.global_batch_size, config.training.seq_length
    check_batch(rows, ranks, 1, length)  # one rank's rows are really made
    source = resolve_model(config.model)
    assembly = dry_run(config, source, ranks)
    trainer, summary = assembly.trainer, assembly.summary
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
        timings.append(
            step_timing(flops * summary.work_factor, summary.idle_share, transfers, machine)
        )
    timing = max(timings, key=lambda each: each.seconds)
    routes = [route for stage in stages for route in stage.traffic]
    gathered = {route.axis for route in routes if route.purpose == "parameter"}
    warnings = [*_slow_gathers(timing, gathered, micro_batches), *_short_documents(config, source)]
    folded = {name: [a for a in axes if a.size > 1] for name, axes in ctx.mesh.folded.items()}
    spans = {name: [axis] for name, axis in ctx.mesh.axes.items()} | folded
    peak = max(stage.peak for stage in stages)
    on_host = max(stage.on_host for stage in stages) * min(ranks, machine.devices)
    if on_host > machine.host_gib * 2**30:
        warnings.append(
            f"offloading takes {size_in_words(on_host)} of a machine's own memory, and --machine "
            f"gives it {machine.host_gib:,g} GiB"
        )
    sampling = {}
    if rollouts:
        sampling = {"sampling": plan_sampling(config, answers, source, firsts, ranks)}
        resting = max(stage.weights + stage.optimizer for stage in stages)
        peak = max(peak, resting + sampling["sampling"]["state_of_one"])
        warnings.append(
            "the estimates are for one update, on full rows that share no prompt. They leave out "
            "the time of sampling and of rewards"
        )
    return sampling | {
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
        "facts": dict(summary.facts),
        "idle_share": summary.idle_share,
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


def _describe(rank: int, usage: Usage) -> dict[str, Any]:
    by_axis: Counter[str] = Counter()
    by_purpose: Counter[str] = Counter()
    for route, size in usage.traffic.items():
        by_axis[route.axis] += size
        by_purpose[route.purpose] += size
    state = {name: getattr(usage, name) for name in ("weights", "gradients", "optimizer")}
    on_host = {"host": usage.on_host} if usage.on_host else {}
    rest = max(0, usage.peak - sum(state.values()))
    return {
        "rank": rank,
        "memory": state | {"activations": rest, "peak": usage.peak} | on_host,
        "bytes_by_axis": dict(by_axis),
        "bytes_by_purpose": dict(by_purpose),
    }
