"""Hands each line of metrics to all who want it. On other ranks than the first it does nothing."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from statistics import median

import yaml

from lightron_core.checkpoint.places import local_folder
from lightron_core.data.opening import CorpusFacts
from lightron_core.errors import LightronError, counted, first_line
from lightron_core.report.console import evaluation_line, fact_in_words, step_line
from lightron_core.report.curve import LossCurve, draw
from lightron_core.report.metrics import Line, MetricsFile
from lightron_core.report.trackers import start_trackers
from lightron_core.run.model_files import may_lengthen
from lightron_core.run.session import Session


class Reporter:
    def __init__(self, session: Session, data: CorpusFacts, done: int) -> None:
        self._data = data
        self._session, self._config, self._done = session, session.config, done
        self._console = session.console
        self._active = session.world.rank == 0
        self._open = ExitStack()
        self._recent_times: deque[float] = deque(maxlen=20)
        if not self._active:
            return
        folder = local_folder(self._config.output_dir)
        self._trackers = start_trackers(self._config, done, self._console)
        with self._writing():
            resolved = yaml.safe_dump(session.resolved_config(), sort_keys=False)
            (folder / "resolved.yaml").write_text(resolved)
            self._metrics = MetricsFile(folder, done)
        self._curve = LossCurve(self._metrics.kept)
        self._picture = folder / "loss.svg"
        self._console.facts(self._summary())
        for warning in (*session.ctx.warnings, *data.warnings, *self._metrics.warnings):
            self._console.warn(warning)
        if late := [s for s in session.schedule.starts if s > self._config.training.total_steps]:
            self._console.warn(f"the run ends before the phase from step {late[0]:,} begins")
        if may_lengthen(session.source, session.schedule.longest_row) is False:
            self._console.warn(
                "training.seq_length is more than the model's max_position_embeddings, which an "
                "export keeps, since its RoPE depends on it"
            )

    def __enter__(self) -> None:
        if self._active:
            for tracker in self._trackers:
                self._open.callback(tracker.close)
            self._open.callback(self._draw)
            total = self._config.training.total_steps
            self._show = self._open.enter_context(self._console.progress(total, self._done))
            self._show(self._done, total, f"step {self._done}/{total}")

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind in (None, LightronError):  # after a crash, other ranks must not be kept waiting
            with self._writing():
                self._open.close()

    def record(self, line: Line, notes: Sequence[str] = ()) -> None:
        if not self._active:
            return
        with self._writing():
            self._metrics.write(line)
        self._curve.add(line)
        for tracker in self._trackers:
            tracker.send(line)
        if "loss" in line:
            self._show_step(line)
        else:
            self._console.say((evaluation_line(line), "green"))
        for note in notes:
            self._console.say(note)

    def flush(self) -> None:
        """Before a checkpoint: no step that it holds may be missing from the metrics."""
        if self._active:
            with self._writing():
                self._metrics.sync()
            self._draw()

    def _draw(self) -> None:
        try:
            draw(self._picture, self._curve.series)
        except (OSError, ArithmeticError, ValueError) as error:
            self._console.warn(f"loss.svg was not drawn: {first_line(error)}")

    def _show_step(self, line: Line) -> None:
        training = self._config.training
        step = line["step"]
        self._recent_times.append(line["step_time"])
        total = training.total_steps
        left = f"{timedelta(seconds=round(median(self._recent_times) * (total - step)))} left"
        self._show(step, total, f"step {step}/{total}  loss {line['loss']:.4f}  {left}")
        if step in self._session.schedule.starts[1:]:
            self._console.say((f"A new phase begins: {self._batch_at(step)}", "bold"))
        if step % training.log_interval == 0 or step in (self._done + 1, total):
            self._console.say(step_line(line, total), "" if self._console.is_live else f"  {left}")
        if line.get("skipped"):
            is_finite = math.isfinite(line["loss"] + line["grad_norm"] + line.get("aux_loss", 0))
            cause = (
                "its gradient norm is a spike"
                if is_finite
                else "its loss or gradient is not finite"
            )
            self._console.warn(f"step {step} is skipped: {cause}")

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            path = error.filename2 or error.filename or self._config.output_dir
            raise LightronError(
                f"output_dir: {path} cannot be written: {error.strerror}."
            ) from None

    def _batch_at(self, step: int) -> str:
        training = self._session.schedule.at(step).training
        rows, size = training.global_batch_size, training.micro_batch_size
        micro_batches = counted(self._session.ctx.count_micro_batches(rows, size), "micro-batch")
        return f"{counted(rows, 'row')} of {training.seq_length}, {micro_batches} a rank"

    def _summary(self) -> list[tuple[str, str]]:
        session, ctx = self._session, self._session.ctx
        sizes = [(math.prod(entry.shape), entry.trainable) for entry in ctx.ledger]
        total = sum(n for n, _ in sizes)
        trained = sum(n for n, trainable in sizes if trainable)
        model = [self._config.model.name, session.source.config.model_type, f"{total:,} parameters"]
        model.append(f"{trained:,} trained" if trained < total else None)
        model.append("pretrained" if self._config.model.pretrained else "random weights")
        dtype = str(ctx.dtype).removeprefix("torch.")
        others = [
            p.name for p in ctx.stack.plugins if p.name not in (*ctx.mesh.axes, *ctx.mesh.folded)
        ]
        mesh = [
            ctx.mesh.layout.describe(),
            *others,
            f"{counted(ctx.mesh.size, 'rank')} on {ctx.device.type} in {dtype}",
        ]
        method = f"{self._config.objective.name}, {self._config.optimizer.name}"
        start = f", resuming after step {self._done}" if self._done else ""
        return [
            ("mesh", ", ".join(mesh)),
            *[("", f"{name}: {fact_in_words(value)}") for name, value in ctx.facts.items()],
            ("model", ", ".join(filter(None, model))),
            *[("", note) for note in session.notes],
            *[("data", line) for line in self._data.summary],
            ("step", f"{self._batch_at(self._done + 1)}; {method}"),
            ("run", f"{self._config.output_dir}{start}"),
        ]
