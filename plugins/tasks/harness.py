"""Runs lm-evaluation-harness on the model under its stack. It needs the extra `harness`."""

import math
from collections.abc import Mapping
from importlib.util import find_spec
from itertools import groupby
from typing import Any

from pydantic import Field, NonNegativeInt, PositiveInt

from lightron_core import Config
from lightron_core.api import Options, first_line
from lightron_core.api.family import NO_TARGET
from lightron_core.api.sampling import DataFailure, Task, TaskSetting

_COLD = 1e-3  # a temperature at which the likeliest token has nearly all the probability


class HarnessOptions(Options):
    tasks: list[str] = Field(min_length=1)
    """Its names of tasks or groups, such as `arc_easy`."""
    include_path: str | None = None
    """A folder with tasks of your own."""
    num_fewshot: NonNegativeInt | None = None
    """Solved examples before each question. By default as each task says."""
    limit: PositiveInt | None = None
    """Use only this many questions of each task."""
    chat: bool = False
    """Put questions through the tokenizer's chat template."""


class Harness(Task):
    """The metrics of lm-evaluation-harness's tasks."""

    options_model = HarnessOptions
    options: HarnessOptions

    def check(self, config: Config) -> None:
        if not find_spec("lm_eval"):
            raise self.error("it needs lm-evaluation-harness: pip install 'lightron[harness]'.")

    def set_up(self, setting: TaskSetting) -> None:
        from lm_eval.api.model import LM
        from lm_eval.tasks import TaskManager

        super().set_up(setting)
        if not setting.prompts.tokenizer:
            raise self.error("its tasks are text, and the model has no tokenizer.")
        self._manager = TaskManager(include_path=self.options.include_path)
        if unknown := set(self.options.tasks) - set(self._manager.all_tasks):
            raise self.error(f"it has no task {min(unknown)!r}. `lm-eval ls tasks` lists them.")
        self._model = type("Lightron", (_Adapter, LM), {})(setting)

    def evaluate(self) -> Mapping[str, float]:
        """Every rank runs the harness alike, and so makes the same calls."""
        from lm_eval import simple_evaluate

        options = self.options
        try:
            with self.setting.world.watchdog.long_task():
                found = simple_evaluate(
                    self._model,
                    tasks=list(options.tasks),
                    num_fewshot=options.num_fewshot,
                    limit=options.limit,
                    apply_chat_template=options.chat,
                    task_manager=self._manager,
                    bootstrap_iters=0,
                    log_samples=False,
                )
        except (OSError, ValueError) as error:  # its data, or a task that would run model's code
            raise DataFailure(f"{self.place}: {first_line(error)}") from None
        by_task = found["results"] if found else {}  # it tells only a machine's first rank
        metrics = {
            f"{task}/{name.removesuffix(',none')}": float(value)
            for task, results in by_task.items()
            for name, value in results.items()
            if isinstance(value, float | int) and "," in name and "_stderr" not in name
        }
        return dict(self.setting.world.gather(metrics)[0])


class _Adapter:
    """The harness's `LM`, on an Engine."""

    tokenizer_name = "lightron"

    def __init__(self, setting: TaskSetting) -> None:
        super().__init__()
        assert setting.prompts.tokenizer
        self._engine, self._tokenizer = setting.engine, setting.prompts.tokenizer
        self._length = setting.engine.config.training.seq_length

    def loglikelihood(self, requests: list[Any]) -> list[tuple[float, bool]]:
        examples = [self._example(*self._split(*request.args)) for request in requests]
        plain, cold = (self._engine.logprobs(examples, temperature=t) for t in (1.0, _COLD))
        pairs = zip(plain, cold, strict=True)
        return [(float(a.sum()), bool((b > math.log(0.5)).all())) for a, b in pairs]

    def loglikelihood_rolling(self, requests: list[Any]) -> list[float]:
        """Each window has a full row before it, as far as the text allows."""
        windows = []
        for number, request in enumerate(requests):
            ids = self._first_token() + self._encode(request.args[0])
            for start in range(1, len(ids), self._length):
                windows.append(
                    (number, self._example(ids[:start], ids[start : start + self._length]))
                )
        totals = [0.0] * len(requests)
        found = self._engine.logprobs([example for _, example in windows], temperature=1.0)
        for (number, _), logprobs in zip(windows, found, strict=True):
            totals[number] += float(logprobs.sum())
        return totals

    def generate_until(self, requests: list[Any]) -> list[str]:
        texts = []
        for how, alike in groupby(requests, key=lambda request: request.args[1]):
            most = how.get("max_gen_toks", 256)
            prompts = [{"input_ids": self._context(request.args[0])} for request in alike]
            temperature = how.get("temperature", 1.0) if how.get("do_sample") else 0.0
            cuts = {name: how[name] for name in ("top_k", "top_p") if how.get(name)}
            until = [how["until"]] if isinstance(how.get("until"), str) else how.get("until") or []
            for [answer] in self._engine.sample(prompts, most, temperature, **cuts):
                ends = (answer.text.find(end) for end in until if end and end in answer.text)
                texts.append(answer.text[: min(ends, default=None)])
        return texts

    def apply_chat_template(self, chat: Any, add_generation_prompt: bool = True) -> str:
        return self._tokenizer.full.apply_chat_template(
            chat,
            tokenize=False,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=not add_generation_prompt,
        )

    def _split(self, context: str, continuation: str) -> tuple[list[int], list[int]]:
        """They are tokenised together, and white space between them goes with the second."""
        if not context.rstrip():
            return self._first_token(), self._encode(context + continuation)
        before = self._context(context.rstrip())
        return before, self._context(context + continuation)[len(before) :]

    def _example(self, before: list[int], targets: list[int]) -> dict[str, list[int]]:
        """It loses its start if it is longer than a row."""
        example = {"input_ids": before + targets, "labels": [NO_TARGET] * len(before) + targets}
        return {name: values[-self._length - 1 :] for name, values in example.items()}

    def _context(self, text: str) -> list[int]:
        ids, start = self._encode(text), self._tokenizer.start_ids
        return (ids if ids[:1] == start else start + ids) or self._first_token()

    def _first_token(self) -> list[int]:
        start = self._tokenizer.full.bos_token_id
        return self._tokenizer.end_ids if start is None else [start]

    def _encode(self, text: str) -> list[int]:
        return [int(each) for each in self._tokenizer.encode([text])[0]]
