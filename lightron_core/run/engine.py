"""The Engine: a model under its stack, for a training loop of your own."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property, partial, wraps
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

import torch
from torch import Tensor

from lightron_core.batches import Row
from lightron_core.checkpoint.folder import CheckpointFolder
from lightron_core.checkpoint.linked import as_stored
from lightron_core.checkpoint.locations import is_there
from lightron_core.checkpoint.state import whole_weight
from lightron_core.config import Config
from lightron_core.config.training import TrainingOptions
from lightron_core.data.given import RowMaker
from lightron_core.engine.exports import Export, LazyTensor
from lightron_core.engine.step import Step, Totals
from lightron_core.errors import LightronError
from lightron_core.loading.weights import twin_names
from lightron_core.model.naming import Link
from lightron_core.run.joining import joined
from lightron_core.run.lines import evaluation_metrics, objective_metrics, step_metrics
from lightron_core.run.scoring import target_logprobs
from lightron_core.run.state import RunState
from lightron_core.run.world import World

Examples = Sequence[Mapping[str, Any]]
P = ParamSpec("P")
T = TypeVar("T")


def _watched(
    method: Callable[Concatenate["Engine", P], T],
) -> Callable[Concatenate["Engine", P], T]:
    """Within a call, a rank that waits in vain hangs. Between calls the program takes its time."""

    @wraps(method)
    def call(self: "Engine", /, *arguments: P.args, **named: P.kwargs) -> T:
        with self._world.watchdog.in_call():
            return method(self, *arguments, **named)

    return call


class Engine:
    """Use it in a `with` block: alone, or on each rank under torchrun.

    It resumes from the newest checkpoint in `output_dir`, if there is one. Examples are records as
    in a data file. Every rank makes the same calls with the same examples, and gets the same
    answers. A mistake raises LightronError.
    """

    def __init__(
        self, config: Config, world: World | None = None, state: RunState | None = None
    ) -> None:
        """`world` is for ranks that `run_ranks` has started. `state` is for Lightron's own loop."""
        self._open = ExitStack()
        with ExitStack() as on_failure:
            on_failure.push(self._open)
            self._world = world or self._open.enter_context(
                joined(config.training.device, config.training.hang_timeout)
            )
            self.rank, self.size = self._world.rank, self._world.size
            self._state = state or self._load(config)
            self.config = self._state.config  # with its length in steps
            self.trainer = self._state.models.trainer
            """This rank's model, with its `ctx`."""
            self.step = self._loaded = self._state.saved_step
            """The number of steps taken."""
            if not world:
                usual = TrainingOptions.model_fields["hang_timeout"].default
                is_patient = config.training.hang_timeout == usual
                self._world.watchdog.watch_calls(self.trainer.ctx.activity, is_patient)
            on_failure.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *error: Any) -> None:
        self._open.__exit__(kind, *error or (None, None))

    @_watched
    def logprobs(self, examples: Examples) -> list[Tensor]:
        """For each example, its targets' log-probabilities. A pair's chosen ones come first."""
        rows = self._rows(self._row_maker.for_scoring, examples)
        with self._own_randomness():
            return target_logprobs(self.trainer, self._world, rows)

    @_watched
    def forward_backward(self, examples: Examples) -> dict[str, Any]:
        """Add the gradient of the objective's mean over `examples`. Returns `loss` and `tokens`."""
        trainer = self.trainer
        if not (rows := self._rows(self._row_maker.for_training, examples)):
            raise LightronError("forward_backward: there are no examples.")
        parts = [[rows[index] for index in part] for part in trainer.deal(range(len(rows)))]
        with self._own_randomness():
            step = trainer.forward_backward(self.step + 1, parts, len(rows))
        totals = trainer.totals(step)
        line = {"loss": totals.loss, "tokens": step.targets}
        return line | objective_metrics(trainer, step, totals)

    @_watched
    def update(self) -> dict[str, Any]:
        """Clip the gradients and step. Returns `grad_norm`, `lr`, and whether it was `skipped`."""
        if not self.trainer.has_gradients:
            raise LightronError("update: there are no gradients. Call forward_backward first.")
        step, totals = self.trainer.apply_gradients()
        self._count(step)
        return {"grad_norm": totals.grad_norm, "lr": step.learning_rate, "skipped": step.is_skipped}

    @_watched
    def train_step(self) -> dict[str, Any]:
        """One step on the config's own data. Returns its line of metrics.jsonl."""
        if self.trainer.has_gradients:
            raise LightronError("train_step: call update first, for the gradients so far.")
        if not (data := self._state.data):
            raise LightronError("dataset: train_step needs its `name`. Or use forward_backward.")
        number = self.step + 1
        with self._own_randomness():
            rows, total_rows = data.next_rows(number), len(data.schedule.rows(number))
            step, totals = self.trainer.train_step(number, rows, total_rows)
        self._count(step)
        return step_metrics(self.trainer, step, totals)

    @_watched
    def evaluate(self, may_stop: bool = False) -> dict[str, Any]:
        """The loss over the config's evaluation data, as a line of metrics.jsonl.

        With `may_stop`, a plugin's request to stop cuts it short, and the line is then empty.
        """
        trainer, data = self.trainer, self._state.data
        if not data or not (parts := data.evaluation_parts()):
            raise LightronError(
                "eval: the config has no such section. Add `eval: {name: FILE}` or, to a run that "
                "has not begun, `eval: {holdout: 0.05}`."
            )
        by_source: dict[str, list[tuple[int, int, Totals]]] = {}
        for done, (name, numbers) in enumerate(parts, 1):
            with self._own_randomness():
                step, totals = trainer.evaluate(self.step, data.evaluation_rows(numbers))
            by_source.setdefault(name, []).append((step.targets, step.count, totals))
            if may_stop and totals.stop and done < len(parts):
                return {}
        line = {"step": self.step} | evaluation_metrics(trainer.model.objective, by_source)
        trainer.stack.events.after_evaluation(ctx=trainer.ctx, line=line)
        return line

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """Whole tensors one at a time, as in transformers' state_dict. Adapters are merged."""
        trainer, ledger, model = self.trainer, self.trainer.ctx.ledger, self.trainer.model
        tensors = {e.name: LazyTensor(e.shape, partial(whole_weight, trainer, e)) for e in ledger}
        export = Export(tensors, {}, False, self.config.model.name)
        for plugin in trainer.stack.plugins:
            plugin.edit_export(export)
        added = {entry.name for entry in ledger if entry.declaration.added}
        tensors = {name: each for name, each in export.tensors.items() if name not in added}
        tensors = {twin: tensors[e.name] for e in ledger for twin in twin_names(model, e)} | tensors
        shapes = {name: tensor.shape for name, tensor in tensors.items()}
        links: list[Link] = model.naming.state_dict(shapes) if model.naming else []
        for name, tensor in as_stored(tensors, links).items():
            with self._world.watchdog.in_call():
                whole = tensor.load().contiguous()
            yield name, whole

    @_watched
    def save(self) -> Path:
        """Write an ordinary checkpoint of the steps so far, and return its folder."""
        folder = CheckpointFolder(self.config.output_dir).path / f"step-{self.step}"
        if self._state.saved_step != self.step or not self._world.gather(is_there(folder))[0]:
            self._state.start_save(self.step, findings=self._row_maker.findings)
        self._state.wait_for_save()
        return folder

    def _load(self, config: Config) -> RunState:
        with self._own_randomness():
            state = RunState(self._world, config, owns_folder=False)
        self._open.callback(state.close)
        of_data = state.data.facts.warnings if state.data else ()
        for warning in (*state.models.summary.warnings, *of_data):
            self._world.console.warn(warning)
        return state

    @cached_property
    def _row_maker(self) -> RowMaker:
        return RowMaker(self._state.form_setting, self._state.models.source.vocab_size)

    def _rows(self, make: Callable[[Examples], list[Row]], examples: Examples) -> list[Row]:
        rows = make(examples)
        for warning in self._row_maker.new_warnings():
            self._world.console.warn(warning)
        return rows

    def _own_randomness(self) -> Any:
        """Each forward pass seeds torch's generators, which the program must not notice."""
        gpus = [self._world.local_rank] if torch.cuda.is_initialized() else []
        return torch.random.fork_rng(gpus, enabled=not self._world.owns_process)

    def _count(self, step: Step) -> None:
        self.step, training = step.number, self.config.training
        is_first_past_the_end = step.number == max(training.total_steps, self._loaded) + 1
        if is_first_past_the_end and training.lr_schedule != "constant":
            self._world.console.warn(
                f"step {step.number} is past training.total_steps, where the learning rate stays "
                f"at {step.learning_rate:g}. Raise that, or set `lr_schedule: constant`"
            )
