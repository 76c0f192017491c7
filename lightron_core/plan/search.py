"""Ranks stacks of the bundled plugins by formula, then rehearses the best until one fits.

This is the one part of the core, beside the original config format, that knows plugins by name.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from statistics import fmean
from typing import Any, NamedTuple

from lightron_core.config import Config
from lightron_core.engine.stack import Stack, changes_model
from lightron_core.errors import LightronError
from lightron_core.loading.source import resolve_model
from lightron_core.model.decoder import Decoder
from lightron_core.model.spec import Spec
from lightron_core.plan.machines import Machine
from lightron_core.plan.planner import RESERVE, for_planning, make_plan
from lightron_core.plan.timing import Transfer, step_timing
from lightron_core.run.preflight import dry_run

_SEARCHED = ("tp", "cp-ulysses", "cp-ring", "ep", "pp", "fsdp2", "ddp", "recompute")
_SHOWN, _REHEARSALS = 10, 4


@dataclass(frozen=True)
class Candidate:
    tp: int
    cp: int
    ep: int
    pp: int
    shards: int
    copies: int
    micro_batch_size: int
    recompute: bool

    def plugins(self, spec: Spec) -> list[Any]:
        context = "cp-ulysses" if spec.kv_heads % (self.tp * self.cp) == 0 else "cp-ring"
        sized = {"tp": self.tp, context: self.cp, "ep": self.ep, "pp": self.pp}
        plugins: dict[str, Any] = {name: {"size": size} for name, size in sized.items() if size > 1}
        if self.tp > 1:
            plugins["tp"]["sequence_parallel"] = True
        if self.shards * self.cp > 1:
            plugins["fsdp2"] = {"size": self.shards}
        if self.copies > 1:
            plugins["ddp"] = {"size": self.copies}
        stack = [{name: options} for name, options in plugins.items()]
        return ["recompute", *stack] if self.recompute else stack


class _Sizes(NamedTuple):
    spec: Spec
    dense: float
    experts: float
    """The weights of an average layer, outside its experts and in them."""
    flops: float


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


def _estimate(
    c: Candidate, sizes: _Sizes, config: Config, machine: Machine, width: int, trained: float
) -> tuple[float, float]:
    """Seconds for a step, and bytes on the fullest rank.

    `width` is the bytes of an activation, and `trained` the share of the weights that learn.
    """
    spec = sizes.spec
    length = config.training.seq_length
    sharers = c.shards * c.copies
    rows = math.ceil(config.training.global_batch_size / sharers)
    micro_batches = math.ceil(rows / c.micro_batch_size)
    layers = math.ceil(spec.layers / c.pp)
    tokens = c.micro_batch_size * length / c.cp
    passes = 3 if c.recompute else 2
    sparse = len(spec.sparse_layers) / spec.layers
    ffn = sparse * spec.expert_ffn * spec.top_k + (1 - sparse) * spec.ffn
    attention = 2 * (spec.heads + spec.kv_heads) * spec.head_dim
    dense, experts = sizes.dense / c.tp, sizes.experts / c.tp / c.ep
    table = spec.vocab * spec.hidden / c.tp
    shared = layers * dense + table * (1 if spec.tied or c.pp > 1 else 2)

    group = c.shards * c.cp
    expert_group = group // math.gcd(group, c.ep)
    weights = shared / group + layers * experts / expert_group
    state = (max(2, width) * (1 - trained) + 16 * trained) * weights
    # A layer keeps both gathered inputs whole, and its share of all else.
    kept = (
        2 * spec.hidden * (1 + sparse * spec.top_k) + (2 * spec.hidden + attention + 4 * ffn) / c.tp
    )
    held = layers * min(micro_batches, c.pp)
    activations = (
        tokens * width * (held * spec.hidden / c.tp + kept if c.recompute else held * kept)
    )
    memory = state + activations + (2 + 8 * trained) * table + (4 + 4 * trained) * (dense + experts)

    def share(size: int) -> float:
        return (size - 1) / size

    def crosses(*sizes: int) -> bool:
        return machine.is_crossed_by(math.prod(sizes), c.tp * c.cp * c.pp * sharers)

    each = tokens * width * layers * micro_batches * passes
    ring = spec.kv_heads % (c.tp * c.cp) != 0
    context = 2 * spec.kv_heads * spec.head_dim * (c.cp - 1) if ring else attention * share(c.cp)
    sharded = shared * share(group) + layers * experts * share(expert_group)
    transfers = [
        (each * 4 * spec.hidden * share(c.tp), crosses(c.tp), "activation"),
        (each * context / c.tp, crosses(c.tp, c.cp), "activation"),
        (
            each * 2 * sparse * spec.top_k * spec.hidden * share(c.ep),
            crosses(c.tp, c.ep),
            "activation",
        ),
        (2 * tokens * width * micro_batches * spec.hidden / c.tp * (c.pp > 1), True, "activation"),
        (sharded * (2 * width + 4 * trained) * micro_batches, crosses(c.tp, group), "parameter"),
        (8 * trained * weights * share(c.copies), crosses(c.tp, group, c.copies), "gradient"),
    ]
    layer_flops = sizes.flops - spec.head_flops
    flops = (layer_flops * (1 + c.recompute / 3) + spec.head_flops) * rows * length
    idle = (c.pp - 1) / (micro_batches + c.pp - 1)
    own_flops = flops / (c.tp * c.cp * c.pp)
    sent = [Transfer(*each) for each in transfers]
    return step_timing(own_flops, idle, sent, machine).seconds, memory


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
    sizes = _Sizes(spec, dense, experts, model.flops_per_token(length))
    scored = [
        (_estimate(c, sizes, config, machine, width, trained), c)
        for c in _candidates(spec, config, ranks, machine)
    ]
    fitting = sorted(
        (s for s in scored if s[0][1] <= machine.memory * (1 - RESERVE)), key=lambda s: s[0]
    )
    ranking: list[dict[str, Any]] = []
    plan = None
    rehearsals = 0
    seen = set()
    for (seconds, memory), candidate in fitting:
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
    return {"considered": len(scored), "stacks": ranking, "plan": plan if ranking else None}
