"""Pipeline parallelism: each rank holds a run of layers, and micro-batches flow through them.

The model is cut into stages, which hand on activations ([rows, length, hidden]) going forward and
their gradients going back. A tied embedding lives on the first rank and the last, and the ledger
has those two sum its gradient.

schedules.py says who does what in which order, and timeline.py checks that. transfers.py adds when
each receive is posted. executor.py then does it, over the links of links.py.
"""

from collections.abc import Collection
from itertools import accumulate, pairwise
from typing import Any

from pydantic import NonNegativeInt, PositiveInt
from torch import nn

from lightron_core.api import LightronError, import_object, suggest
from lightron_core.api.family import Decoder
from lightron_core.api.parallel import (
    AxisOptions,
    Chunk,
    Context,
    Layout,
    Plugin,
    Step,
    Summary,
    Trait,
    hookimpl,
    seams,
)
from lightron_plugins.pp.executor import Executor
from lightron_plugins.pp.links import make_links
from lightron_plugins.pp.schedules import SCHEDULES, V_SHAPED, Action, Schedule, v_placement
from lightron_plugins.pp.timeline import Plans, check_complete, idle_share
from lightron_plugins.pp.transfers import Turn, check_transfers, with_receives


class PpOptions(AxisOptions):
    schedule: str = "1f1b"
    """`gpipe`, `1f1b`, `interleaved`, `zero-bubble`, `zero-bubble-v`, `dualpipe-v`, or your own
    as `module:function`.
    """
    stages_per_rank: PositiveInt | None = None
    """For `interleaved`, where it is 2 by default, and for your own schedule."""
    placement: list[NonNegativeInt] | None = None
    """For your own schedule: the rank of each stage. By default stage s is on rank s % size."""
    split: list[NonNegativeInt] | None = None
    """The layers in each stage. By default the work is evened out, counting head and tower."""


class PipelineParallel(Plugin):
    """Split the layers into stages."""

    options_model = PpOptions
    options: PpOptions
    allows_deferred_loss = True
    does = (Trait.CUTS_LAYERS,)
    follows = (Trait.CHANGES_MODEL,)
    needs_seams = True
    reads_declarations = True
    handles_shared_prompts = True

    @hookimpl
    def build_mesh(self, layout: Layout) -> None:
        layout.add_axis(self, "layers", self.options.size, outermost=True)

    @hookimpl
    def wrap_model(self, ctx: Context, model: Decoder) -> None:
        axis = ctx.mesh.axes[self.name]
        self._ranks = axis.size
        self._rank = axis.coordinate(ctx.mesh.rank)
        self._schedule, per_rank = self._choose_schedule()
        self._placement = self._place_stages(per_rank)
        split = self._split(ctx, model, len(self._placement))
        borders = pairwise(accumulate(split, initial=0))
        self._chunks = [
            Chunk(range(*border), first=stage == 0, last=stage == len(split) - 1)
            for stage, border in enumerate(borders)
        ]
        own = [c for s, c in enumerate(self._chunks) if self._placement[s] == self._rank]
        seams.chunks.replace(ctx, own, by=self)
        self._links = make_links(ctx, axis, self._placement)
        self._unconnected = list(self._links.values()) if ctx.device.type == "cuda" else []
        self._keep_own_modules(ctx, model)

        self._plans: dict[int, Plans] = {}
        self._programs: dict[tuple[int, bool], list[list[Turn]]] = {}
        plans = self._checked_plans(ctx.count_micro_batches(ctx.config.training.global_batch_size))
        self._idle_share = idle_share(plans, len(split))

    def summarise_set_up(self) -> Summary:
        layers = " ".join(str(len(chunk.layers)) for chunk in self._chunks)
        facts: dict[str, Any] = {"layers a stage": layers, "pipeline idle share": self._idle_share}
        return Summary(facts, idle_share=self._idle_share)

    @hookimpl
    def schedule_step(self, ctx: Context, step: Step) -> bool:
        while self._unconnected:  # in the order of their making, which all ranks share
            self._unconnected.pop(0).connect(ctx.device)
        programs = self._programs_for(len(step.batches), step.training)
        Executor(programs, self._rank, self._chunks, self._links, ctx.device).run(step)
        return True

    def _programs_for(self, micro_batches: int, training: bool) -> list[list[Turn]]:
        if (micro_batches, training) not in self._programs:
            plans = self._checked_plans(micro_batches)
            if not training:
                plans = [[action for action in plan if action.kind == "F"] for plan in plans]
            programs = with_receives(plans, len(self._chunks))
            check_transfers(programs, len(self._chunks))
            self._programs[micro_batches, training] = programs
        return self._programs[micro_batches, training]

    def _choose_schedule(self) -> tuple[Schedule, int]:
        name, per_rank = self.options.schedule, self.options.stages_per_rank
        if name in V_SHAPED:
            if per_rank not in (None, 2):
                raise self.error(f"{name} has two stages a rank. Leave out `stages_per_rank`.")
            return V_SHAPED[name], 2
        if name in SCHEDULES and name != "interleaved" and per_rank not in (None, 1):
            raise self.error(f"{name} has one stage a rank. For more, use `schedule: interleaved`.")
        if self._ranks == 1 and per_rank not in (None, 1):
            raise self.error("several stages a rank need a size of 2 or more.")
        if name in SCHEDULES:
            usual = 2 if name == "interleaved" and self._ranks > 1 else 1
            return SCHEDULES[name], per_rank or usual
        if ":" not in name:
            raise self.error(f"there is no schedule {name!r}. {suggest(name, SCHEDULES)}")
        try:
            return import_object(name), per_rank or 1
        except LightronError as error:
            raise self.error(f"schedule: {error}") from None

    def _place_stages(self, per_rank: int) -> list[int]:
        placement = self.options.placement
        if placement is None and self.options.schedule in V_SHAPED:
            return v_placement(self._ranks)
        if placement is None:
            return list(range(self._ranks)) * per_rank
        if self.options.schedule in SCHEDULES or self.options.stages_per_rank:
            raise self.error("`placement` is for your own schedule, in place of `stages_per_rank`.")
        if set(placement) != set(range(self._ranks)):
            raise self.error(
                f"placement {placement} must name each rank from 0 to {self._ranks - 1}."
            )
        return placement

    def _checked_plans(self, micro_batches: int) -> Plans:
        if micro_batches not in self._plans:
            sizes = self._ranks, len(self._chunks), micro_batches
            try:
                plans = [[Action(*action) for action in plan] for plan in self._schedule(*sizes)]
                check_complete(plans, *sizes, self._placement)
                idle_share(plans, len(self._chunks))
            except (LightronError, TypeError) as error:
                raise self.error(
                    f"the schedule {self.options.schedule} fails when the number of "
                    f"micro-batches is {micro_batches}: {error}."
                ) from None
            self._plans[micro_batches] = plans
        return self._plans[micro_batches]

    def _split(self, ctx: Context, model: Decoder, stages: int) -> list[int]:
        # A split given by hand is meant for the trained model, not for a teacher of another depth.
        split, layers = self.options.split, model.spec.layers
        split = None if ctx.is_second_model and sum(split or ()) != layers else split
        joined = {
            n for n, layer in model.blocks().items() if getattr(layer, "needs_previous", False)
        }
        most = layers + 1 - len(joined)
        reason = f" Layers {min(joined) - 1} to {max(joined)} share tensors." if joined else ""
        if split is None and stages > most:
            raise self.error(
                f"{stages} stages are too many for {layers} layers and the head.{reason} "
                f"Lower `size` or `stages_per_rank` to make at most {most}."
            )
        costs = [model.layer_flops(n, ctx.config.training.seq_length) for n in range(layers)]
        if split is None and model.towers:  # as a layer before the first, so it may stand alone
            tower = sum(each.flops_per_token() for each in model.towers)
            later = {number + 1 for number in joined}
            first, *rest = balanced_split([tower, *costs], model.spec.head_flops, stages, later)
            return [first - 1, *rest]
        if split is None:
            return balanced_split(costs, model.spec.head_flops, stages, joined)
        if len(split) != stages or sum(split) != layers or 0 in split[1:-1]:
            raise self.error(
                f"split {split} must deal {layers} layers to {stages} stages, and only the "
                "first and the last may get none."
            )
        if cuts := joined & set(accumulate(split)):
            raise self.error(f"split {split} cuts before layer {min(cuts)}.{reason} Leave it out.")
        return split

    def _keep_own_modules(self, ctx: Context, model: Decoder) -> None:
        axis = ctx.mesh.axes[self.name]
        trunk = model.model
        at_end = {"first": self._placement[0], "last": self._placement[-1]}
        owners = {module: {at_end[end] for end in ends} for module, ends in model.ends.items()}
        for rank, chunk in zip(self._placement, self._chunks, strict=True):
            owners |= {trunk.layers[str(n)]: {rank} for n in chunk.layers}
        for module, holders in owners.items():
            for entry in ctx.ledger.within(module):
                entry.place(axis, sorted(holders), ctx.mesh.rank)
        for name, layer in list(trunk.layers.items()):
            if self._rank not in owners[layer]:
                del trunk.layers[name]
        for parent in (model, trunk):
            for name, module in list(parent.named_children()):
                if self._rank not in owners.get(module, {self._rank}):
                    setattr(parent, name, nn.Identity())


def balanced_split(
    costs: list[float], head_cost: float, stages: int, joined: Collection[int] = ()
) -> list[int]:
    """Layers for each stage, so that the slowest is fastest. None begins at a `joined` layer."""
    work = [*costs, head_cost]
    before = list(accumulate(work, initial=0.0))
    # best[n]: the slowest stage, the spread and the split of the first n items.
    best: dict[int, tuple[float, float, list[int]]] = {0: (0.0, 0.0, [])}
    for _ in range(stages):
        best = {
            end: min(
                (max(slowest, cost), spread + cost**2, [*split, end - start])
                for start, (slowest, spread, split) in best.items()
                if start < end
                for cost in [before[end] - before[start]]
            )
            for end in range(min(best) + 1, len(work) + 1)
            if end not in joined
        }
    *split, last = best[len(work)][2]
    return [*split, last - 1]
