"""The training loop of one rank: the Engine, with checkpoints, evaluations, reports and signals."""

import math
from typing import Any

from lightron_core.checkpoint.folder import CheckpointFolder
from lightron_core.config import Config
from lightron_core.errors import LightronError, counted
from lightron_core.report.metrics import best_evaluation, has_evaluation
from lightron_core.run.engine import DataFailure, Engine
from lightron_core.run.figures import step_figures
from lightron_core.run.generation import show_sample
from lightron_core.run.machine import peak_flops
from lightron_core.run.reporter import Reporter
from lightron_core.run.signals import StopRequest
from lightron_core.run.world import World

_SIGNAL = "a signal came"


def train(world: World, config: Config) -> int:
    """Train from the newest checkpoint, if any, to the last step. Returns an exit status."""
    with _Run(config, world) as run:
        return run.train()


def evaluate(world: World, config: Config) -> dict[str, Any]:
    """Evaluate the newest checkpoint, or the first weights if there is none."""
    with Engine(config, world) as engine:
        world.gather(None)
        world.watchdog.watch_steps(engine._ctx)
        return engine.evaluate()


class _Run(Engine):
    def _load(self) -> int:
        self._local = self._folder.local  # it is claimed before anything is read
        self._data = self._session.load_data()
        return self._session.load_weights(tidy=True)

    def train(self) -> int:
        config, console, status = self.config, self._session.console, 0
        owes_evaluation = self._world.gather(self.rank == 0 and self._owes_evaluation())[0]
        if self.step < config.training.total_steps or owes_evaluation:
            status = self._loop(owes_evaluation)
        else:
            console.say(
                f"{config.output_dir} is at step {self.step}. Raise training.total_steps to train "
                "on, or choose a new output_dir to start over."
            )
        if self.rank == 0 and config.logging.sample is not None and not status:
            with self._world.watchdog.long_task():
                show_sample(config, self._data.has_prompts, console)
        return status

    def _loop(self, owes_evaluation: bool) -> int:
        self._prepare()
        with self._reporter:
            stopped = owes_evaluation and not self._evaluate_and_go_on()
            while self.step < self.config.training.total_steps and not stopped:
                stopped = self._advance()
            self._wait_for_save()
        self._upload_records()
        stops = self._world.gather((self._stop.signal, self._ctx.stop_reason))
        number = max(number for number, _ in stops)
        self._say_goodbye(stopped, next((why for _, why in stops if why and not number), None))
        return 128 + number if stopped and number else 0

    def _prepare(self) -> None:
        config, ctx = self.config, self._ctx
        if config.checkpoint.enabled:
            self._update_model_files()
        files = self._saver.model_files if config.checkpoint.enabled else {}
        if (
            self.rank == 0
            and config.logging.sample is not None
            and "tokenizer_config.json" not in files
        ):
            raise LightronError(
                "logging.sample: a run on token ids has no tokenizer to read it with. "
                "Name one in model.tokenizer."
            )
        self._skipped, self._save_is_due = 0, False
        self._session.add_auto_plugins(self.step)
        self._peak_flops = peak_flops(ctx.device, ctx.dtype) * self.size if self.rank == 0 else None
        self._reporter = Reporter(self._session, self._data, self.step)
        self._best = self._world.gather(self._best_so_far())[0]
        """The lowest validation loss that a checkpoint has, and its step."""
        self._stop = StopRequest(self._acknowledge_signal)
        self._world.gather(None)
        self._world.watchdog.watch_steps(ctx)

    def _advance(self) -> bool:
        """One step, with the checkpoint and evaluation that follow it. True if the run stops."""
        config = self.config
        try:
            step, totals = self._train_step()
        except DataFailure as failure:
            if self._saved < self.step and not self._skipped:
                self._save()
            self._wait_for_save()
            raise LightronError(
                f"{failure} Stopped at step {self.step}. {self._what_is_saved()}"
            ) from None
        length = self._session.schedule.at(self.step).training.seq_length
        figures = step_figures(self._trainer, step, totals, self._peak_flops, length)
        self._reporter.record(figures, step.notes)
        last = self.step == config.training.total_steps
        self._skipped = 0 if totals.finite else self._skipped + 1
        if self._skipped == config.training.max_skipped_steps:
            self._wait_for_save()
            raise LightronError(
                f"the loss or gradient was not finite in {counted(self._skipped, 'step')} in a "
                f"row, up to step {self.step}. {self._what_is_saved()} Try a lower learning_rate."
            )
        self._save_is_due |= last or totals.stop or self.step % config.checkpoint.interval == 0
        # A skipped step changed no weight, but the weights may be why it was skipped. So a
        # checkpoint, and with it a stop, waits for the next sound step if there will be one.
        is_sound = totals.finite or (last and self._skipped < self.step)
        stops = totals.stop and not last and (is_sound or not config.checkpoint.enabled)
        if is_sound and self._save_is_due:
            self._save()
        if self._evaluation_is_due() and not stops:
            self._wait_for_save()  # a crash in the evaluation must not take the checkpoint with it
            stops = not self._evaluate_and_go_on() and (is_sound or last)
            if stops and is_sound and self._saved < self.step:
                self._save()
        if config.checkpoint.enabled:
            self._saver.poll()
        return stops

    def _save(self) -> None:
        self._save_is_due = False
        if self.config.checkpoint.enabled:
            self._reporter.flush()
            self._start_save(spared=[self._best[1]] if self._best else [])

    def _upload_records(self) -> None:
        try:
            if self.rank == 0:
                with self._world.watchdog.long_task():
                    self._folder.upload(self._folder.records())
        except (OSError, LightronError) as error:
            self._session.console.warn(f"the newest metrics are only in {self._local}: {error}")

    def _best_so_far(self) -> tuple[float, int] | None:
        if self.rank or not self.config.checkpoint.keep_best:
            return None
        checkpoints = CheckpointFolder(self.config.output_dir).newest_first()
        return best_evaluation(self._local, [each.stated_step for each in checkpoints])

    def _keep_if_best(self, loss: float) -> None:
        is_best = math.isfinite(loss) and (self._best is None or loss < self._best[0])
        if self.config.checkpoint.keep_best and self.step and is_best:
            self._best = loss, self.step
            if self._saved < self.step:
                self._save()

    def _wait_for_save(self) -> None:
        if self.config.checkpoint.enabled:
            self._saver.wait()

    def _evaluation_is_due(self) -> bool:
        options = self.config.eval
        last = self.step == self.config.training.total_steps
        return options is not None and (last or self.step % options.interval == 0)

    def _owes_evaluation(self) -> bool:
        """A new run begins with one, and a resumed run makes up one that was cut short."""
        is_done = self.step and has_evaluation(self._local, self.step)
        return self._evaluation_is_due() and not is_done

    def _evaluate_and_go_on(self) -> bool:
        """False if it was cut short, or if someone has asked to stop a run that has steps left."""
        if line := self._evaluate(may_stop=True):
            self._reporter.record(line)
            self._keep_if_best(line["eval_loss"])
        is_asked = any(self._world.gather(self._ctx.stop_reason))
        return bool(line) and not (is_asked and self.step < self.config.training.total_steps)

    def _acknowledge_signal(self) -> None:
        self._ctx.request_stop(_SIGNAL)
        self._world.watchdog.stopping = True
        saving = " and a checkpoint" if self.config.checkpoint.enabled else ""
        self._session.console.say(
            f"Stopping after this step{saving}. A second Ctrl-C leaves at once."
        )

    def _what_is_saved(self) -> str:
        if not self._saved:
            return "Nothing was saved."
        path = CheckpointFolder(self.config.output_dir).newest_first()[0].path
        lost = "" if self._saved == self.step else "Nothing after it was saved."
        return f"The newest checkpoint is {path}. {lost}".strip()

    def _say_goodbye(self, stopped: bool, reason: str | None) -> None:
        if self.rank == 0:
            verb = "Stopped" if stopped else "Finished"
            why = f": {reason}" if stopped and reason else ""
            again = " Run the same command to resume." if stopped and self._saved else ""
            if self._best:
                again += " The best validation loss, {:.4f}, is step-{}'s.".format(*self._best)
            self._session.console.say(
                f"{verb} at step {self.step}{why}. {self._what_is_saved()}{again}"
            )
