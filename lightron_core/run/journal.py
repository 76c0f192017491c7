"""The first rank's record of a launch: resolved.yaml, metrics.jsonl, and events for reporters."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import yaml

from lightron_core.engine.plugin import Summary
from lightron_core.errors import LightronError
from lightron_core.run.description import describe, resolved_config, warnings_of_length
from lightron_core.run.metrics import Line, MetricsFile
from lightron_core.run.report_events import Run
from lightron_core.run.reporters import Delivery, make_reporters
from lightron_core.run.state import RunState
from lightron_core.run.world import World


class Journal:
    """On other ranks than the first it does nothing."""

    def __init__(self, world: World, state: RunState) -> None:
        self._world, self._state = world, state
        reporters = make_reporters(state.config.logging.choices) if world.rank == 0 else []
        self._deliveries = [Delivery(reporter, world.console.warn) for reporter in reporters]
        self._metrics: MetricsFile | None = None
        self._run: Run | None = None

    @contextmanager
    def launch(self, summary: Summary, has_tokenizer: bool) -> Iterator[None]:
        """Around the steps of one launch."""
        try:
            if self._world.rank == 0:
                self._begin(summary, has_tokenizer)
            yield
        except LightronError:  # after any other error, the other ranks must not be kept waiting
            self._send("run_ended")
            self.close()
            raise
        self._send("run_ended")

    def record(self, line: Line, notes: Sequence[str] = ()) -> None:
        if self._metrics:
            with self._writing():
                self._metrics.write(line)
        self._send("line_recorded", line=line, notes=notes)

    def before_save(self, step: int) -> None:
        """No step that a checkpoint holds may be missing from the metrics."""
        if self._metrics:
            with self._writing():
                self._metrics.sync()
        self._send("before_save", number=step)

    def training_finished(self) -> None:
        if self._deliveries:
            run = self._run or self._describe(self._state.models.summary, [], has_tokenizer=True)
            self._send("training_finished", run=run)

    def close(self) -> None:
        while self._deliveries:
            self._deliveries.pop().close()

    def _begin(self, summary: Summary, has_tokenizer: bool) -> None:
        state, source = self._state, self._state.models.source
        assert state.data
        with self._writing():
            self._metrics = MetricsFile(state.folder.local, state.saved_step)
        self._run = self._describe(summary, self._metrics.kept, has_tokenizer)
        self._send("run_started", run=self._run)  # a reporter may refuse, so nothing is written yet
        with self._writing():
            resolved = yaml.safe_dump(resolved_config(state.config, source.hub), sort_keys=False)
            (state.folder.local / "resolved.yaml").write_text(resolved)
            self._metrics.open()
        for warning in (
            *summary.warnings,
            *state.data.facts.warnings,
            *self._metrics.warnings,
            *warnings_of_length(state.data.schedule, state.config.training.total_steps, source),
        ):
            self._world.console.warn(warning)

    def _describe(self, summary: Summary, history: list[Line], has_tokenizer: bool) -> Run:
        state, data = self._state, self._state.data
        assert data
        done, console = state.saved_step, self._world.console
        description = describe(state.config, state.models, data, summary, done)
        return Run(
            state.config,
            state.folder.local,
            done,
            history,
            description,
            console,
            has_tokenizer,
            data.facts.has_prompts,
        )

    def _send(self, name: str, **arguments: Any) -> None:
        for delivery in self._deliveries:
            delivery.send(name, **arguments)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            path = error.filename2 or error.filename or self._state.config.output_dir
            raise LightronError(
                f"output_dir: {path} cannot be written: {error.strerror}."
            ) from None
