"""The Engine: a model under its stack, for a training loop of your own."""

import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor

from lightron_core.batches import Row
from lightron_core.checkpoint.folder import CheckpointFolder
from lightron_core.checkpoint.linked import as_stored
from lightron_core.checkpoint.places import is_there
from lightron_core.checkpoint.state import whole_weight
from lightron_core.config import Config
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
from lightron_core.run.checks import check_room
from lightron_core.run.figures import evaluation_figures, objective_figures, step_figures
from lightron_core.run.model_files import model_files
from lightron_core.run.run_folder import RunFolder
from lightron_core.run.saving import Saver
from lightron_core.run.scoring import form_of, target_logprobs
from lightron_core.run.session import Session
from lightron_core.run.world import World, torchrun_store, world_of

Examples = Sequence[Mapping[str, Any]]


class DataFailure(LightronError):
    """Some rank could not read its rows. All ranks raise it, before the step has begun."""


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
            on_failure.push(self.__exit__)
            self._world = world or self._join()
            self.rank, self.size = self._world.rank, self._world.size
            with self._own_randomness():
                self._session = Session(self._world, config)
                self._trainer, self._ctx = self._session.trainer, self._session.ctx
                self.step = self._saved = self._load()
                """The number of steps taken."""
                self.config = self._session.config  # with its length in steps
            on_failure.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._has_failed = kind is not None
        self._open.close()

    def logprobs(self, examples: Examples) -> list[Tensor]:
        """For each example, its targets' log-probabilities. A pair's chosen ones come first."""
        rows = self._row_maker.rows(examples, form_of(self._trainer.model.objective, examples))
        with self._own_randomness():
            return target_logprobs(self._trainer, self._world, rows)

    def forward_backward(self, examples: Examples) -> dict[str, Any]:
        """Add the gradient of the objective's mean over `examples`. Returns `loss` and `tokens`."""
        trainer = self._trainer
        rows = self._row_maker.rows(examples, trainer.model.objective)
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

    def train_step(self) -> dict[str, Any]:
        """One step on the config's own data. Returns its line of metrics.jsonl."""
        step, totals = self._train_step()
        return step_figures(self._trainer, step, totals)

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
            yield name, tensor.load().contiguous()

    def save(self) -> Path:
        """Write an ordinary checkpoint of the steps so far, and return its folder."""
        folder = CheckpointFolder(self.config.output_dir).path / f"step-{self.step}"
        if self._saved != self.step or not self._world.gather(is_there(folder))[0]:
            self._start_save()
        self._saver.wait()
        return folder

    def _join(self) -> World:
        """The world of torchrun's variables, or of a process group that the program has made."""
        timeout = self.config.training.hang_timeout
        if dist.is_initialized():
            if "gloo" not in dist.get_backend_config():
                raise LightronError("the process group needs the backend `cpu:gloo,cuda:nccl`.")
            return world_of(dist.HashStore(), quiet=True, owns_process=False)
        if "GLOO_SOCKET_IFNAME" not in os.environ:
            self._open.callback(os.environ.pop, "GLOO_SOCKET_IFNAME", None)
        self._open.callback(setattr, sys, "excepthook", sys.excepthook)
        self._open.callback(self._leave)
        return world_of(torchrun_store(timeout), quiet=True, owns_process=False)

    def _leave(self) -> None:
        # After an error on one rank of several, waiting for the others could never end.
        if dist.is_initialized() and (dist.get_world_size() == 1 or not self._has_failed):
            dist.barrier()
            dist.destroy_process_group()

    def _load(self) -> int:
        if self.config.dataset.is_given:
            self._session.load_data()
        for warning in self._ctx.warnings:
            self._session.console.warn(warning)
        return self._session.load_weights(tidy=False)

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
        yield self._pending
        for entry, gradient in earlier.items():
            own = entry.tensor.grad
            entry.tensor.grad = gradient if own is None else own.add_(gradient)

    def _train_step(self) -> tuple[Step, Totals]:
        if self._pending:
            raise LightronError("train_step: call update first, for the gradients so far.")
        number = self.step + 1
        with self._own_randomness():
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
            raise DataFailure(next(filter(None, self._world.gather(failure))))
        yield from rows

    def _finish(self, step: Step) -> Totals:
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
        folder, session, config, files = self._folder, self._session, self.config, {}
        if self.rank == 0:
            CheckpointFolder(config.output_dir).place.clear_unfinished()
            check_room(config, session.saved)
            data, encoder = session.data, self._row_maker.encoder
            is_text = encoder.used_tokenizer or bool(data and data.is_text)
            is_chat = encoder.used_template or bool(data and data.is_chat)
            chat = ChatSettings.of(config.dataset)
            length = session.schedule.longest_row
            with self._world.watchdog.long_task():
                files = model_files(session.source, chat, is_text, is_chat, length)
        saver = Saver(session, folder)
        saver.model_files = files
        self._open.callback(saver.close)
        return saver
