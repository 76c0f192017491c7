"""Runs the comparison and, if it fails, looks for the smallest stack that still does."""

import math
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lightron_core.config import Config
from lightron_core.config.schema import TrainingOptions
from lightron_core.engine.layout import Layout
from lightron_core.engine.stack import Stack, changes_model
from lightron_core.engine.trainer import declare_layout
from lightron_core.errors import LightronError
from lightron_core.model.source import resolve_model
from lightron_core.run.capacity import check_rank_count
from lightron_core.run.launch import RankFailure, run_ranks
from lightron_core.run.preflight import dry_run
from lightron_core.verify.shrinking import SMALL_MODEL, shrink_model, shrink_step, without_dropout
from lightron_core.verify.trajectory import FIRST_WEIGHTS, Difference, compare, record

TOLERANCES = {"fp64": 1e-9, "fp32": 2e-4}
_MOST_RANKS_UNASKED = 16


@dataclass
class Verdict:
    tolerance: float
    notes: list[str] = field(default_factory=list)
    errors: dict[str, float] = field(default_factory=dict)
    """The largest relative error at each stage."""
    failure: str | None = None
    smallest_stack: list[str] = field(default_factory=list)

    @property
    def equal(self) -> bool:
        return self.failure is None

    def __str__(self) -> str:
        table = [f"  {stage:<28}{error:.1e}" for stage, error in self.errors.items()]
        ending = self.failure or f"Equal to one process, within {self.tolerance:.0e}."
        return "\n".join([*self.notes, *table, ending])


def verify(
    config: Config, ranks: int | None = None, *, full: bool = False, precision: str = "fp64"
) -> Verdict:
    """Compare the config's stack on `ranks` processes with one process."""
    verdict = Verdict(TOLERANCES[precision])
    config, ranks = _prepare(config, ranks, full, precision, verdict.notes)
    with tempfile.TemporaryDirectory() as folder:
        config = config.changed(output_dir=Path(folder) / "run")  # plugins may write there
        judge = _Judge(config, full, Path(folder), verdict.tolerance)
        inexact = Stack(config.plugins).inexact
        if inexact:
            verdict.notes.append(
                f"{', '.join(inexact)} is inexact by its own word. With it, only the initial "
                "weights and the first loss must agree; the rest of the stack is also compared "
                "without it."
            )
        verdict.errors, verdict.failure = judge.run(config, ranks)
        if inexact and verdict.equal and (rest := _without(config, ranks, inexact)):
            config, ranks = rest
            verdict.notes.append(
                f"With it, the largest error is {max(verdict.errors.values()):.1e}."
            )
            verdict.errors, verdict.failure = judge.run(config, ranks)
        if verdict.failure:
            _narrow_down(judge, config, ranks, verdict)
    return verdict


def _names(config: Config) -> list[str]:
    return [plugin.name for plugin in Stack(config.plugins).plugins]


def _layout(config: Config, ranks: int) -> Layout:
    layout = declare_layout(Stack(config.plugins))
    layout.fit(ranks, config.mesh_order)
    return layout


def _prepare(
    config: Config, ranks: int | None, full: bool, precision: str, notes: list[str]
) -> tuple[Config, int]:
    source = resolve_model(config.model)
    if ranks is None:
        ranks = declare_layout(Stack(config.plugins)).fewest_ranks(open_size=2)
        if ranks > _MOST_RANKS_UNASKED:
            dry_run(config, source, ranks)
            notes.append(
                f"The stack takes {ranks} ranks, so its sizes are lowered to 2. --ranks keeps them."
            )
            config = config.changed(plugins=[_halved(choice) for choice in config.plugins])
            ranks = declare_layout(Stack(config.plugins)).fewest_ranks(open_size=2)
    check_rank_count(ranks)
    ctx = dry_run(config, source, ranks).ctx
    notes.append(
        f"Comparing {ctx.mesh.layout.describe()} on {ranks} rank(s) with one process, in "
        f"{precision}."
    )

    # With a tiny eps, AdamW would blow the rounding in a gradient near zero up to a whole update.
    optimizer = {"learning_rate": 0.01, "lr_schedule": "constant", "warmup_steps": 0, "eps": 0.01}
    unscheduled = TrainingOptions().model_dump(include={"final_lr_ratio", "decay_fraction"})
    how = {"precision": precision, "device": "cuda" if config.training.device == "cuda" else "cpu"}
    config = config.changed(training=optimizer | unscheduled | how, eval=None)
    config, dropouts = without_dropout(config, source)
    if dropouts:
        notes.append(
            f"Dropout is off ({', '.join(dropouts)}), as its masks differ between layouts."
        )
    if not full:
        config = shrink_step(
            config, ranks, math.prod(axis.size for axis in ctx.mesh.splitting("rows"))
        )
        training = config.training
        notes.append(
            f"The data is made up: {training.global_batch_size} uneven rows of up to "
            f"{training.seq_length} tokens a step."
        )
        if (size := sum(math.prod(entry.shape) for entry in ctx.ledger)) > SMALL_MODEL:
            config = shrink_model(config, source, ranks)
            notes.append(
                f"The model of {size:,} parameters is shrunk, keeping its heads, ties and "
                "remainders. --full keeps it, and the data, whole."
            )
    return config, ranks


def _halved(choice: Any) -> dict[str, Any]:
    options = {key: value for key, value in choice.options.items() if not isinstance(value, list)}
    size = choice.options.get("size")
    return {choice.name: options | {"size": 2} if size and size > 2 else choice.options}


def _without(config: Config, ranks: int, names: list[str]) -> tuple[Config, int] | None:
    """The stack without these plugins, and the ranks left for it, if that can run."""
    axes = _layout(config, ranks).axes
    ranks //= math.prod(axes[name].size for name in names if name in axes)
    kept = Stack(config.plugins).choices(lambda plugin: plugin.name not in names)
    order = config.mesh_order and [name for name in config.mesh_order if name not in names]
    smaller = config.changed(plugins=kept, mesh_order=order)
    try:
        dry_run(smaller, resolve_model(smaller.model), ranks)
    except LightronError:
        return None
    return smaller, ranks


class _Judge:
    def __init__(self, config: Config, real_data: bool, folder: Path, tolerance: float) -> None:
        self._arguments, self._tolerance = (real_data, folder), tolerance
        stack = Stack(config.plugins)
        self.part_of_the_model = [plugin.name for plugin in stack.plugins if changes_model(plugin)]
        alone = config.changed(plugins=stack.choices(changes_model), mesh_order=None)
        [self._expected] = run_ranks(record, 1, alone, *self._arguments)

    def run(self, config: Config, ranks: int) -> tuple[dict[str, float], str | None]:
        try:
            results = run_ranks(compare, ranks, config, *self._arguments)
        except RankFailure as failure:
            if failure.status == 130:
                raise
            return {}, f"it does not run: {failure}"
        found: list[Difference] = sorted(difference for each in results for difference in each)
        errors: dict[str, float] = {}
        for each in found:
            errors[each.stage] = max(errors.get(each.stage, 0.0), each.error)
        if missing := self._expected - {(each.stage, each.tensor) for each in found}:
            return errors, "no rank has the {} of {}.".format(*min(missing))
        exact = not Stack(config.plugins).inexact
        for each in found:
            counts = (
                exact or each.stage in (FIRST_WEIGHTS, "loss of step 1") or each.error == math.inf
            )
            if counts and each.error > self._tolerance:
                what = f"{each.tensor} ({each.stage})" if each.tensor else f"the {each.stage}"
                return (
                    errors,
                    f"the first to differ is {what} on rank {each.rank}, by {each.error:.1e} "
                    "of its size.",
                )
        return errors, None


def _narrow_down(judge: _Judge, config: Config, ranks: int, verdict: Verdict) -> None:
    failure, shrank = verdict.failure, True
    while shrank:
        shrank = False
        for name in _names(config):
            smaller = name not in judge.part_of_the_model and _without(config, ranks, [name])
            if smaller and smaller[0].plugins and (still := judge.run(*smaller)[1]):
                (config, ranks), failure, shrank = smaller, still, True
    verdict.smallest_stack = _names(config)
    verdict.failure = (
        f"NOT equal to one process. The smallest stack that fails is "
        f"[{', '.join(verdict.smallest_stack)}] on {ranks} rank(s): {failure}"
    )
