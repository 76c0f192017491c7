"""The Engine: a model under its stack, for a training loop of your own."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property, partial, wraps
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

import torch
from torch import Tensor

from lightron_core.batches import Row
from lightron_core.checkpoint.folder import CheckpointFolder
from lightron_core.checkpoint.linked import as_stored
from lightron_core.checkpoint.places import is_there
from lightron_core.checkpoint.state import whole_weight
from lightron_core.config import Config
from lightron_core.config.training import TrainingOptions
from lightron_core.data.encoding import ChatSettings
from lightron_core.data.feed import Feed
from lightron_core.data.given import RowMaker
from lightron_core.engine.exports import Export, LazyTensor
from lightron_core.engine.ledger import Entry
from lightron_core.engine.step import Step, notify
from lightron_core.engine.trainer import Totals
from lightron_core.errors import LightronError
from lightron_core.loading.weights import twin_names
from lightron_core.model.naming import Link
from lightron_core.model.objective import Objective
from lightron_core.run.checks import check_room
from lightron_core.run.figures import evaluation_figures, objective_figures, step_figures
from lightron_core.run.joining import joined
from lightron_core.run.model_files import model_files
from lightron_core.run.resuming import BAD_RECORD
from lightron_core.run.run_folder import RunFolder
from lightron_core.run.saving import Saver
from lightron_core.run.scoring import form_of, target_logprobs
from lightron_core.run.session import Session
from lightron_core.run.world import World

Examples = Sequence[Mapping[str, Any]]
P = ParamSpec("P")
T = TypeVar("T")


class DataFailure(LightronError):
    """Some rank could not read its rows. All ranks raise it, before the step has begun."""


def _watched(
    method: Callable[Concatenate["Engine", P], T],
) -> Callable[Concatenate["Engine", P], T]:
    """Within a call, a rank that waits in vain hangs. Between calls the program takes its time."""

    @wraps(method)
    def call(engine: "Engine", /, *arguments: P.args, **named: P.kwargs) -> T:
        with engine._world.watchdog.in_call():
            return method(engine, *arguments, **named)

    return call


class Engine:
    """Use it in a `with` block: alone, or on each rank under torchrun.

    It resumes from the newest checkpoint in `output_dir`, if there is one. Examples are records as
    in a data file. Every rank makes the same calls with the same examples, and gets the same
    answers. A mistake raises LightronError.
    """

    def __init__(self, config: Config, world: World | None = None) -> None:
        """`world` is for ranks that `lightron_core.testing.run_ranks` has started."""
        self.config = config
        self._open = ExitStack()
        self._pending: Step | None = None
        with ExitStack() as on_failure:
            on_failure.push(self._open)
            self._world = world or self._open.enter_context(
                joined(config.training.device, config.training.hang_timeout)
            )
            self.rank, self.size = self._world.rank, self._world.size
            with self._own_randomness():
                self._session = Session(self._world, config)
                self._trainer, self._ctx = self._session.trainer, self._session.ctx
                self.step = self._saved = self._load()
                """The number of steps taken."""
                self.config = self._session.config  # with its length in steps
            self._loaded = self.step
            if not world:
                usual = TrainingOptions.model_fields["hang_timeout"].default
                self._world.watchdog.watch_calls(self._ctx, config.training.hang_timeout == usual)
            on_failure.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *error: Any) -> None:
        self._open.__exit__(kind, *error or (None, None))

    @_watched
    def logprobs(self, examples: Examples) -> list[Tensor]:
        """For each example, its targets' log-probabilities. A pair's chosen ones come first."""
        rows = self._rows(examples, form_of(self._trainer.model.objective, examples))
        with self._own_randomness():
            return target_logprobs(self._trainer, self._world, rows)

    @_watched
    def forward_backward(self, examples: Examples) -> dict[str, Any]:
        """Add the gradient of the objective's mean over `examples`. Returns `loss` and `tokens`."""
        trainer = self._trainer
        rows = self._rows(examples, trainer.model.objective)
        if not rows:
            raise LightronError("forward_backward: there are no examples.")
        parts = [[rows[index] for index in part] for part in trainer.deal(range(len(rows)))]
        with self._own_randomness(), self._adding_to_gradients() as earlier:
            step = trainer.start_step(self.step + 1, parts, training=True)
            step.rows = len(rows)
            step.draw = earlier.draw + 1 if earlier else 0
            trainer.compute(step)
        totals = trainer.totals(step)
        if earlier:  # the update must see all of it: a loss that is not finite, and the counts
            step.loss += earlier.loss * 0  # NaN, unless that is finite
            for name, own in step.statistics.items():
                own += earlier.statistics[name]
        self._pending = step
        return {"loss": totals.loss, "tokens": step.targets} | objective_figures(
            trainer, step, totals
        )

    @_watched
    def update(self) -> dict[str, Any]:
        """Clip the gradients and step. Returns `grad_norm`, `lr`, and whether it was `skipped`."""
        step, self._pending = self._pending, None
        if step is None:
            raise LightronError("update: there are no gradients. Call forward_backward first.")
        totals = self._finish(step)
        return {
            "grad_norm": totals.grad_norm,
            "lr": step.learning_rate,
            "skipped": step.is_skipped,
        }

    @_watched
    def train_step(self) -> dict[str, Any]:
        """One step on the config's own data. Returns its line of metrics.jsonl."""
        step, totals = self._train_step()
        return step_figures(self._trainer, step, totals)

    @_watched
    def evaluate(self) -> dict[str, Any]:
        """The loss over the config's evaluation data, as a line of metrics.jsonl."""
        return self._evaluate(may_stop=False)

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """Whole tensors one at a time, as in transformers' state_dict. Adapters are merged."""
        trainer, ledger, model = self._trainer, self._ctx.ledger, self._trainer.model
        tensors = {e.name: LazyTensor(e.shape, partial(whole_weight, trainer, e)) for e in ledger}
        export = Export(tensors, {}, False, self.config.model.name)
        for plugin in self._ctx.stack.plugins:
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
        if self._saved != self.step or not self._world.gather(is_there(folder))[0]:
            self._start_save()
        self._saver.wait()
        return folder

    def _load(self) -> int:
        data = self._session.load_data() if self.config.dataset.is_given else None
        for warning in (*self._ctx.warnings, *(data.warnings if data else ())):
            self._session.console.warn(warning)
        return self._session.load_weights(tidy=False)

    def _rows(self, examples: Examples, objective: Objective) -> list[Row]:
        rows = self._row_maker.rows(examples, objective)
        for warning in self._row_maker.new_warnings():
            self._session.console.warn(warning)
        return rows

    def _own_randomness(self) -> Any:
        """Each forward pass seeds torch's generators, which the program must not notice."""
        gpus = [self._world.local_rank] if torch.cuda.is_initialized() else []
        return torch.random.fork_rng(gpus, enabled=not self._world.owns_process)

    @contextmanager
    def _adding_to_gradients(self) -> Iterator[Step | None]:
        """Plugins begin each step's sums from zero, so earlier gradients wait on the side."""
        earlier: dict[Entry, Tensor] = {}
        for entry in self._ctx.ledger.trained():
            if entry.tensor.grad is not None:
                earlier[entry] = entry.tensor.grad.clone()
                entry.tensor.grad = None
        try:
            yield self._pending
        except BaseException:  # the pass counts for nothing, so that the program can try another
            for entry in self._ctx.ledger.trained():
                entry.tensor.grad = None
            raise
        finally:
            for entry, gradient in earlier.items():
                own = entry.tensor.grad
                entry.tensor.grad = gradient if own is None else own.add_(gradient)

    def _train_step(self) -> tuple[Step, Totals]:
        if self._pending:
            raise LightronError("train_step: call update first, for the gradients so far.")
        number = self.step + 1
        with self._own_randomness(), self._adding_to_gradients():
            step = self._trainer.start_step(number, self._rows_of(number), training=True)
            step.rows = len(self._session.schedule.rows(number))
            self._trainer.compute(step)
        return step, self._finish(step)

    def _rows_of(self, number: int) -> Iterator[list[Row]]:
        feed, data = self._feed, self._session.data
        if not (data and data.reads_in_training):
            yield from feed.rows(number)
            return
        try:
            rows = feed.rows(number)
            failure = None
        except LightronError as error:
            rows = []
            failure = str(error)
        failures = torch.tensor(int(failure is not None))
        self._trainer.everyone.all_reduce(failures, "statistics").wait()
        if failures:
            if self.rank == 0:
                with suppress(OSError):
                    (self.config.output_dir / BAD_RECORD).write_bytes(b"%d" % self.step)
            raise DataFailure(next(filter(None, self._world.gather(failure))))
        yield from rows

    def _finish(self, step: Step) -> Totals:
        training = self.config.training
        is_first_past_the_end = step.number == max(training.total_steps, self._loaded) + 1
        if is_first_past_the_end and training.lr_schedule != "constant":
            self._session.console.warn(
                f"step {step.number} is past training.total_steps, where the learning rate stays "
                f"at {step.learning_rate:g}. Raise that, or set `lr_schedule: constant`"
            )
        notify(step.before_update)
        totals = self._trainer.totals(step)
        self._trainer.update(step, totals)
        self.step = step.number
        return totals

    def _evaluate(self, may_stop: bool) -> dict[str, Any]:
        """Each evaluation row once. The line is empty if a request to stop cut it short."""
        data = self._session.data
        size = self.config.training.global_batch_size
        trainer = self._trainer
        if not data or not data.eval_rows:
            raise LightronError(
                "eval: the config has no such section. Add `eval: {name: FILE}` or, to a run that "
                "has not begun, `eval: {holdout: 0.05}`."
            )
        places = range(sum(data.eval_rows.values()))
        by_source: dict[str, list[tuple[int, int, Totals]]] = {}
        for name, count in data.eval_rows.items():
            own = places[:count]
            places = places[count:]
            by_source[name] = []
            for first in range(0, count, size):
                with self._own_randomness():
                    rows = self._session.evaluation_rows(own[first : first + size])
                    step = trainer.start_step(self.step, rows, training=False)
                    trainer.run_passes(step)
                totals = trainer.totals(step)
                by_source[name].append((step.targets, step.count, totals))
                if may_stop and totals.stop and (places or first + size < count):
                    return {}
        line = {"step": self.step} | evaluation_figures(trainer.model.objective, by_source)
        notify(self._ctx.after_evaluation, line)
        return line

    def _start_save(self, spared: Sequence[int] = ()) -> None:
        self._update_model_files()
        self._saver.save(self.step, self._session.cursors_after(self.step), spared)
        self._saved = self.step

    @cached_property
    def _folder(self) -> RunFolder:
        folder = RunFolder(self._world, self.config)
        self._open.callback(folder.release)
        return folder

    @cached_property
    def _feed(self) -> Feed:
        if not self._session.data:
            raise LightronError("dataset: train_step needs its `name`. Or use forward_backward.")
        workers, last = self.config.dataset.num_workers, self.config.training.total_steps
        feed = Feed(self._session.training_rows, workers, last, self._session.schedule.has_stream)
        self._open.callback(feed.close)
        return feed

    @cached_property
    def _row_maker(self) -> RowMaker:
        return RowMaker(self.config, self._session.source)

    @cached_property
    def _saver(self) -> Saver:
        folder, checkpoints = self._folder, CheckpointFolder(self.config.output_dir)
        steps = [0, *(each.stated_step or 0 for each in checkpoints.newest_first())]
        if (newest := self._world.gather(max(steps))[0]) > self._session.newest_step:
            raise LightronError(
                f"output_dir: another job has saved step {newest} in {self.config.output_dir} "
                "since this one began. Move its checkpoints away, and save again."
            )
        if self.rank == 0:
            checkpoints.place.clear_unfinished()
            check_room(self.config, self._session.saved)
        saver = Saver(self._session, folder)
        self._open.callback(saver.close)
        return saver

    def _update_model_files(self) -> None:
        """They depend on the kinds of data so far: a conversation adds a token to stop at."""
        session, saver = self._session, self._saver
        data, encoder = session.data, self._row_maker.encoder
        kinds = {
            "text": encoder.used_tokenizer or bool(data and data.is_text),
            "chat": encoder.used_template or bool(data and data.is_chat),
        }
        new = {kind for kind, is_met in kinds.items() if is_met} - session.data_kinds
        session.data_kinds |= new
        saver.wait()
        if self.rank == 0 and (new or not saver.model_files):
            is_text, is_chat = (kind in session.data_kinds for kind in kinds)
            chat, length = ChatSettings.of(self.config.dataset), session.schedule.longest_row
            with self._world.watchdog.long_task():
                saver.model_files = model_files(session.source, chat, is_text, is_chat, length)
