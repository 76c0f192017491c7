"""The training loop of one rank."""

import signal
import time
from typing import Any

from lightron_core.checkpoint.folder import CheckpointFolder
from lightron_core.checkpoint.model_files import model_files
from lightron_core.checkpoint.saving import Saver
from lightron_core.config import Config
from lightron_core.data.encoding import ChatSettings
from lightron_core.data.feed import Feed
from lightron_core.engine.optimizer import learning_rate
from lightron_core.engine.step import Step
from lightron_core.engine.trainer import Totals
from lightron_core.errors import LightronError
from lightron_core.report.metrics import has_evaluation
from lightron_core.report.reporter import Reporter
from lightron_core.run.checks import check_room, claim_output_dir
from lightron_core.run.generation import generate
from lightron_core.run.machine import peak_flops, peak_memory
from lightron_core.run.session import Session
from lightron_core.run.signals import StopRequest
from lightron_core.run.world import World


def train(world: World, config: Config) -> int:
    """Train from the newest checkpoint, if any, to the last step. Returns an exit status."""
    session = Session(world, config)
    lock = claim_output_dir(world, config)
    session.load_data()
    done = session.load_weights(tidy=True)
    status = 0
    owes_evaluation = world.gather(world.rank == 0 and _owes_evaluation(config, done))[0]
    if done < config.training.total_steps or owes_evaluation:
        status = _Loop(session, done).run(owes_evaluation)
    else:
        session.console.say(
            f"{config.output_dir} is at step {done}. Raise training.total_steps to train on, or "
            "choose a new output_dir to start over."
        )
    if world.rank == 0 and config.logging.sample is not None and not status:
        with world.watchdog.long_task():
            _show_sample(session, config.logging.sample)
    if lock:
        lock.release()
    return status


def _evaluates_after(config: Config, step: int) -> bool:
    last = step == config.training.total_steps
    return config.eval is not None and (last or step % config.eval.interval == 0)


def _owes_evaluation(config: Config, done: int) -> bool:
    """A new run begins with one, and a resumed run makes up one that was cut short."""
    return _evaluates_after(config, done) and not (done and has_evaluation(config.output_dir, done))


def _show_sample(session: Session, prompt: str) -> None:
    config, asks = session.config, session.data.has_prompts
    text = generate(
        str(config.output_dir),
        prompt,
        chat=None if asks else False,
        temperature=0.7,
        trust_remote_code=config.model.trust_remote_code,
    )
    session.console.say("\nA sample of the model's text:\n\n", prompt, "\n" * asks, text)


def evaluate(world: World, config: Config) -> dict[str, Any]:
    """Evaluate the newest checkpoint, or the first weights if there is none."""
    session = Session(world, config)
    session.load_data()
    step = session.load_weights(tidy=False)
    world.gather(None)
    world.watchdog.watch_steps(session.ctx)
    return session.evaluate(step)


class _Loop:
    def __init__(self, session: Session, done: int) -> None:
        self._session = session
        self._done = self._saved = done
        self._skipped, self._save_is_due = 0, False
        self._config = config = session.config
        world, ctx, files = session.world, session.ctx, {}
        if world.rank == 0:
            CheckpointFolder(config.output_dir).clear_unfinished()
            check_room(config, ctx.ledger)
            if config.checkpoint.enabled:
                chat, data = ChatSettings.of(config.dataset), session.data
                with world.watchdog.long_task():
                    files = model_files(session.source, chat, data.is_text, data.is_chat)
            if config.logging.sample is not None and "tokenizer_config.json" not in files:
                raise LightronError(
                    "logging.sample: a run on token ids has no tokenizer to read it with. "
                    "Name one in model.tokenizer."
                )
        self._saver = Saver(session.trainer, session.about(), files, world)
        self._feed = Feed(
            session.training_rows, config.dataset.num_workers, config.training.total_steps
        )
        self._flops_per_token = session.trainer.model.flops_per_token(config.training.seq_length)
        self._peak_flops = (
            peak_flops(ctx.device, ctx.dtype) * world.size if world.rank == 0 else 1.0
        )
        self._reporter = Reporter(session, done)

    def run(self, owes_evaluation: bool) -> int:
        session, total = self._session, self._config.training.total_steps
        self._stop = StopRequest(self._acknowledge_stop)
        session.world.gather(None)
        session.world.watchdog.watch_steps(session.ctx)
        with self._reporter:
            stopped = owes_evaluation and not self._evaluate()
            while self._done < total and not stopped:
                stopped = self._advance()
            self._saver.wait()
        self._say_goodbye(stopped)
        return 128 + (self._stop.signal or signal.SIGTERM) if stopped else 0

    def _advance(self) -> bool:
        """One step, with the checkpoint and evaluation that follow it. True if the run stops."""
        config, number = self._config, self._done + 1
        totals = self._step(number)
        self._done, last = number, number == config.training.total_steps
        self._skipped = 0 if totals.finite else self._skipped + 1
        if self._skipped == config.training.max_skipped_steps:
            self._saver.wait()
            raise LightronError(
                f"the loss or gradient was not finite in {self._skipped} step(s) in a row, up to "
                f"step {number}. {self._what_is_saved()} Try a lower learning_rate."
            )
        self._save_is_due |= last or totals.stop or number % config.checkpoint.interval == 0
        # A skipped step changed no weight, but the weights may be why it was skipped. So a
        # checkpoint, and with it a stop, waits for the next sound step if there will be one.
        is_sound = totals.finite or (last and self._skipped < number)
        stops = totals.stop and not last and (is_sound or not config.checkpoint.enabled)
        if is_sound and self._save_is_due:
            self._save()
        if _evaluates_after(config, number) and not stops:
            self._saver.wait()  # a crash in the evaluation must not take the checkpoint with it
            stops = not self._evaluate() and (is_sound or last)
            if stops and is_sound and self._saved < number:
                self._save()
        self._saver.poll()
        return stops

    def _step(self, number: int) -> Totals:
        trainer = self._session.trainer
        step = trainer.start_step(number, self._feed.rows(number), training=True)
        trainer.run_passes(step)
        totals = trainer.totals(step, stop=bool(self._stop.signal))
        trainer.update(step, totals)
        self._reporter.record(self._line(step, totals), step.notes)
        return totals

    def _save(self) -> None:
        self._save_is_due = False
        if self._config.checkpoint.enabled:
            self._reporter.flush()
            self._saver.save(self._done)
            self._saved = self._done

    def _evaluate(self) -> bool:
        """False if a signal cut it short."""
        if line := self._session.evaluate(self._done, lambda: bool(self._stop.signal)):
            self._reporter.record(line)
        return bool(line)

    def _acknowledge_stop(self) -> None:
        self._session.world.watchdog.stopping = True
        saving = " and a checkpoint" if self._config.checkpoint.enabled else ""
        self._session.console.say(
            f"Stopping after this step{saving}. A second Ctrl-C leaves at once."
        )

    def _line(self, step: Step, totals: Totals) -> dict[str, Any]:
        seconds = time.perf_counter() - step.started
        line: dict[str, Any] = {
            "step": step.number,
            "loss": totals.loss,
            "grad_norm": totals.grad_norm,
            "lr": learning_rate(self._config.training, step.number),
            "tokens": step.targets,
            "step_time": seconds,
            "tokens_per_second": step.inputs / seconds,
            "mfu": step.inputs * self._flops_per_token / seconds / self._peak_flops,
            "peak_memory": peak_memory(self._session.ctx.device),
        }
        if len(counts := totals.expert_counts[totals.expert_counts.sum(1) > 0]):
            shares = counts / counts.sum(1, keepdim=True)
            line["aux_loss"] = totals.aux_loss
            line["expert_load"] = shares.mean(0).tolist()
            line["expert_imbalance"] = float(shares.max()) * shares.shape[1]
        if not totals.finite:
            line["skipped"] = True
        return line | step.metrics

    def _what_is_saved(self) -> str:
        if not self._saved:
            return "Nothing was saved."
        path = CheckpointFolder(self._config.output_dir).newest_first()[0].path
        lost = "" if self._saved == self._done else "Nothing after it was saved."
        return f"The newest checkpoint is {path}. {lost}".strip()

    def _say_goodbye(self, stopped: bool) -> None:
        if self._session.world.rank == 0:
            verb = "Stopped" if stopped else "Finished"
            again = " Run the same command to resume." if stopped and self._saved else ""
            self._session.console.say(
                f"{verb} at step {self._done}. {self._what_is_saved()}{again}"
            )
