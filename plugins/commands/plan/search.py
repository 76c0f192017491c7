"""Ranks stacks of the bundled plugins by formula, then rehearses the best until one fits."""

import math
from collections.abc import Iterator
from itertools import product
from statistics import fmean
from typing import Any

from lightron_core import Config
from lightron_core.api import LightronError
from lightron_core.api.family import Decoder, Spec
from lightron_core.api.tools import Stack, changes_model, dry_run, resolve_model
from lightron_plugins.commands.plan.formulas import Candidate, Estimate, ModelSizes
from lightron_plugins.commands.plan.machines import Machine
from lightron_plugins.commands.plan.planner import RESERVE, for_planning, make_plan

_SEARCHED = ("tp", "cp-ulysses", "cp-ring", "ep", "pp", "fsdp2", "ddp", "recompute")
_SHOWN, _REHEARSALS = 10, 4


def _divisors(number: int) -> list[int]:
    return [n for n in range(1, number + 1) if number % n == 0]


def _candidates(spec: Spec, config: Config, ranks: int, machine: Machine) -> Iterator[Candidate]:
    rows, length = config.training.global_batch_size, config.training.seq_length
    for tp, cp, pp in product(_divisors(ranks), repeat=3):
        sharers, left = divmod(ranks, tp * cp * pp)
        even = spec.heads % tp == 0 and tp <= machine.devices and cp <= max(1, length // 1024)
        if left or not even or pp > spec.layers or sharers > rows:
            continue
        eps = _divisors(math.gcd(sharers * cp, spec.experts)) if spec.sparse_layers else [1]
        sizes = [size for size in (1, 2, 4, 8) if size <= math.ceil(rows / sharers)]
        for ep, shards, size, again in product(eps, _divisors(sharers), sizes, (False, True)):
            yield Candidate(tp, cp, ep, pp, shards, sharers // shards, size, again)


def search(config: Config, ranks: int, machine: Machine) -> dict[str, Any]:
    """The stacks that fit, fastest first, and the plan of the first."""
    config = for_planning(config)
    source = resolve_model(config.model)
    width = {"bf16": 2, "fp64": 8}.get(config.training.precision, 4)
    given = Stack(config.plugins)
    before = given.choices(changes_model)
    after = given.choices(lambda p: p.name not in _SEARCHED and not changes_model(p))
    alone = dry_run(config.changed(plugins=before, mesh_order=None), source, 1)
    if not isinstance(model := alone.model, Decoder):
        raise LightronError("--search knows the families that `lightron plugins` lists, no other.")
    ledger, spec = alone.ctx.ledger, model.spec
    trained = sum(e.box.numel for e in ledger.trained()) / sum(e.box.numel for e in ledger)
    length = config.training.seq_length
    dense, experts = map(fmean, zip(*model.layer_weights, strict=True))
    sizes = ModelSizes(spec, dense, experts, model.flops_per_token(length), width, trained)
    candidates = list(_candidates(spec, config, ranks, machine))
    fitting = []
    for candidate in candidates:
        estimate = Estimate(candidate, sizes, config.training, machine)
        if (memory := estimate.memory()) <= machine.memory * (1 - RESERVE):
            fitting.append((estimate.seconds(), memory, candidate))
    fitting.sort(key=lambda each: each[:2])

    ranking: list[dict[str, Any]] = []
    plan = None
    rehearsals = 0
    seen = set()
    for seconds, memory, candidate in fitting:
        plugins = [*before, *candidate.plugins(spec), *after]
        size = candidate.micro_batch_size
        if repr(plugins) in seen:  # its best micro-batch size is listed already
            continue
        trial = config.changed(
            plugins=plugins, mesh_order=None, training={"micro_batch_size": size}
        )
        try:
            dry_run(trial, source, ranks)
        except LightronError:
            continue
        if not ranking:
            plan = make_plan(trial, ranks, machine)
            rehearsals = rehearsals + 1
            if not plan["fits"] and rehearsals < _REHEARSALS:
                continue
            if not plan["fits"]:
                break
            memory = plan["peak_memory"]
        seen.add(repr(plugins))
        stack = {"plugins": plugins, "micro_batch_size": size}
        ranking.append(stack | {"estimated_step_seconds": seconds, "estimated_memory": int(memory)})
        if len(ranking) == _SHOWN:
            break
    return {"considered": len(candidates), "stacks": ranking, "plan": plan if ranking else None}
