"""The Engine: a model under its stack, for a training loop of your own."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import cached_property, partial, wraps
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

import torch
from torch import Tensor

from lightron_core.batches import Row
from lightron_core.checkpoint.folder import CheckpointFolder
from lightron_core.checkpoint.locations import is_there
from lightron_core.config import Config
from lightron_core.config.options import validate
from lightron_core.config.training import TrainingOptions
from lightron_core.data.given import RowMaker
from lightron_core.data.inputs import whole_records
from lightron_core.data.prompts import PromptReader
from lightron_core.engine.step import Step
from lightron_core.engine.trainer import CutShort, MicroBatches
from lightron_core.errors import LightronError
from lightron_core.run.answering import answers_to
from lightron_core.run.joining import joined
from lightron_core.run.lines import objective_metrics, step_metrics
from lightron_core.run.live_weights import as_state_dict
from lightron_core.run.own_loss import OwnLoss, training_on_weights, weighted_rows
from lightron_core.run.samplers import OWN_SAMPLER, SAMPLERS, Answer, Sampler, SamplingOptions
from lightron_core.run.scoring import evaluation_loss, like_its_ids, target_logprobs
from lightron_core.run.state import RunState
from lightron_core.run.tasks import Tasks, TaskSetting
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
            self._tasks = Tasks(self.config)
            self._set_up_tasks()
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
    def sample(
        self,
        prompts: Examples,
        max_new_tokens: int = 64,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float | None = None,
        n: int = 1,
        stop: Sequence[int | str] = (),
        seed: int = 0,
    ) -> list[list[Answer]]:
        """For each prompt, `n` answers from the weights as they are now."""
        how = {"max_new_tokens": max_new_tokens, "temperature": temperature, "stop": stop}
        options = validate(SamplingOptions, how | {"top_k": top_k, "top_p": top_p}, "sample")
        if not isinstance(n, int) or n < 1:
            raise LightronError(f"sample: n: found {n!r}, but it should be a whole number from 1.")
        self._check_head("sample")
        read = self._prompts.read(prompts)
        self._warn_of(self._prompts.new_warnings())
        with self._own_randomness():
            return answers_to(read, n, seed, options, self._prompts, self._sampler)

    @_watched
    def logprobs(
        self, examples: Examples, like_ids: bool = False, temperature: float | None = None
    ) -> list[Tensor]:
        """For each example, its targets' log-probabilities. A pair's chosen ones come first.

        With `like_ids` each stands at its token, and 0 at the others, as `old_logprobs` has them.
        The temperature is by default the objective's.
        """
        self._check_head("logprobs")
        rows = self._rows(self._row_maker.for_scoring, examples)
        with self._own_randomness():
            found = target_logprobs(self.trainer, self._world, rows, temperature)
        return list(map(like_its_ids, rows, found)) if like_ids else found

    @_watched
    def forward_backward(self, examples: Examples, loss: OwnLoss | None = None) -> dict[str, Any]:
        """Add the gradient of the objective's mean over `examples`. Returns `loss` and `tokens`.

        `loss` takes the objective's place. It gets what `logprobs` gives, and returns a number.
        """
        maker, trainer = self._row_maker, self.trainer
        if not (rows := self._rows(maker.for_scoring if loss else maker.for_training, examples)):
            raise LightronError("forward_backward: there are no examples.")
        if loss:
            value, rows = weighted_rows(loss, rows, self.logprobs(examples))
        with self._own_randomness(), training_on_weights(trainer.model) if loss else nullcontext():
            step = trainer.forward_backward(self.step + 1, self._dealt(rows), len(rows))
            totals = trainer.totals(step)
            line = {"loss": value if loss else totals.loss, "tokens": step.targets}
            return line | objective_metrics(trainer, step, totals)

    @_watched
    def update(self, lr: float | None = None) -> dict[str, Any]:
        """Clip the gradients and step. Returns `grad_norm`, `lr`, and whether it was `skipped`.

        `lr` takes the place of the schedule's rate, for this update.
        """
        if not self.trainer.has_gradients:
            raise LightronError("update: there are no gradients. Call forward_backward first.")
        if lr is not None and not 0 <= lr < math.inf:
            raise LightronError(f"update: lr: found {lr}, but it should be 0 or more.")
        step, totals = self.trainer.apply_gradients(lr)
        self._count(step, is_scheduled=lr is None)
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
            if rollouts := self._tasks.rollouts:
                line, notes = rollouts.train_step(number, data.prompts, self._update_on)
                self._latest.notes += notes
            else:
                line = self._update_with(data.next_rows(number), len(data.schedule.rows(number)))
        self._count(self._latest)
        return line

    @_watched
    def evaluate(self, may_stop: bool = False) -> dict[str, Any]:
        """The config's evaluation, as a line of metrics.jsonl.

        With `may_stop`, a plugin's request to stop cuts it short, and the line is then empty.
        """
        trainer, data, options = self.trainer, self._state.data, self.config.eval
        if not options or (options.has_data and not data):
            raise LightronError(
                "eval: the config has no such section. Add `eval: {name: FILE}` or, to a run that "
                "has not begun, `eval: {holdout: 0.05}`."
            )
        line: dict[str, Any] = {"step": self.step}
        stopping = trainer.stopping_on_request() if may_stop else nullcontext()
        try:
            with self._own_randomness(), stopping:
                if data and options.has_data and (rollouts := self._tasks.rollouts):
                    line |= rollouts.evaluate_prompts(data.evaluation_prompts())
                elif data and options.has_data:
                    line |= evaluation_loss(trainer, data, self.step, may_stop)
                line |= self._tasks.evaluate()
        except CutShort:
            return {}
        trainer.stack.events.after_evaluation(ctx=trainer.ctx, line=line)
        return line

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """Whole tensors one at a time, as in transformers' state_dict. Adapters are merged."""
        for name, tensor in as_state_dict(self.trainer).items():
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

    def finish_tasks(self) -> None:
        """For Lightron's own loop, when training has ended."""
        for task in self._tasks:
            task.finish()

    def _check_head(self, call: str) -> None:
        if (objective := self.trainer.model.objective).head_labels:
            raise LightronError(f"{call}: under {objective.name} the model predicts no tokens.")

    def _set_up_tasks(self) -> None:
        state = self._state
        for task in self._tasks:
            self._open.callback(task.close)
            records = partial(whole_records, state.models.source)
            folder = state.folder.local if state.owns_folder else None
            has_prompts = bool(state.data and state.data.facts.has_prompts)
            setting = self._world, self._prompts, records, state.export, folder, has_prompts
            with self._world.watchdog.long_task():
                task.set_up(TaskSetting(self, *setting))

    def _update_on(self, examples: Examples) -> dict[str, Any]:
        assert self._state.data
        rows = self._rows(self._row_maker.for_training, examples)
        size = self._state.data.schedule.at(self.step + 1).training.micro_batch_size
        return self._update_with(self._dealt(rows, size), len(rows))

    def _update_with(self, rows: MicroBatches, total_rows: int) -> dict[str, Any]:
        self._latest, totals = self.trainer.train_step(self.step + 1, rows, total_rows)
        return step_metrics(self.trainer, self._latest, totals)

    def _dealt(self, rows: list[Row], size: int | None = None) -> MicroBatches:
        return [[rows[n] for n in part] for part in self.trainer.deal(range(len(rows)), size)]

    @cached_property
    def _prompts(self) -> PromptReader:
        return PromptReader(self._state.form_setting, self._state.models.source)

    @cached_property
    def _sampler(self) -> Sampler:
        sampler = SAMPLERS.make(OWN_SAMPLER, "sample")
        self._open.callback(sampler.close)
        sampler.set_up(self.trainer, self._world)
        return sampler

    def _load(self, config: Config) -> RunState:
        with self._own_randomness():
            state = RunState(self._world, config, owns_folder=False)
        self._open.callback(state.close)
        self._warn_of(state.warnings)
        return state

    @cached_property
    def _row_maker(self) -> RowMaker:
        setting = self._state.form_setting
        if self._tasks.rollouts:  # the data's form and columns are those of prompts
            setting = replace(setting, source=setting.source.for_given_records())
        return RowMaker(setting, self._state.models.source.vocab_size)

    def _rows(self, make: Callable[[Examples], list[Row]], examples: Examples) -> list[Row]:
        rows = make(examples)
        self._warn_of(self._row_maker.new_warnings())
        return rows

    def _warn_of(self, warnings: Sequence[str]) -> None:
        for warning in warnings:
            self._world.console.warn(warning)

    def _own_randomness(self) -> Any:
        """Each forward pass seeds torch's generators, which the program must not notice."""
        gpus = [self._world.local_rank] if torch.cuda.is_initialized() else []
        return torch.random.fork_rng(gpus, enabled=not self._world.owns_process)

    def _count(self, step: Step, is_scheduled: bool = True) -> None:
        self.step, training = step.number, self.config.training
        is_first_past_the_end = step.number == max(training.total_steps, self._loaded) + 1
        if is_scheduled and is_first_past_the_end and training.lr_schedule != "constant":
            self._world.console.warn(
                f"step {step.number} is past training.total_steps, where the learning rate stays "
                f"at {step.learning_rate:g}. Raise that, or set `lr_schedule: constant`"
            )
