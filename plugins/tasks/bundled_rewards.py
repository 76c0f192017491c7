"""Rewards that come with Lightron. They read what a model wrote as text, and never run it."""

import re
import tempfile
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from lightron_core import export
from lightron_core.api import LightronError, Options, as_path, first_line
from lightron_core.api.family import without_bars
from lightron_core.api.tools import Hub, checkpoint_in
from lightron_plugins.tasks.final_answers import agrees


def _last_text(completion: Any) -> str:
    return completion if isinstance(completion, str) else str(completion[-1]["content"] or "")


class ExactAnswerOptions(Options):
    column: str = "answer"
    """The column with the right answer, or with a solution that marks it, as GSM8K's `#### 18`."""


class ExactAnswer:
    """1 if the final answer is the record's, or one of its list, and else 0.

    It is what stands last in `<answer>` tags or `\\boxed{}`, or after `####` on the last line, or
    else all the text. If the right answer is a number, it is the last number there, unless that is
    part of a formula. Case and spacing do not count. It does no algebra: `1/2` is not `0.5`.
    """

    options_model = ExactAnswerOptions

    def __init__(self, options: ExactAnswerOptions) -> None:
        self._column = options.column

    def __call__(self, completions: list[Any], **columns: Any) -> list[float]:
        by_name = {name.strip().casefold(): values for name, values in columns.items()}
        wanted = columns.get(self._column) or by_name.get(self._column.casefold(), [None])
        rights = [each if isinstance(each, list) and each else [each] for each in wanted]
        if any(r is None or r != r or not str(r).strip() for each in rights for r in each):
            raise LightronError(
                f"the record has no `{self._column}`. If that column has another name, give it "
                "as in `exact-answer: {column: solution}`"
            )
        pairs = zip(map(_last_text, completions), rights, strict=True)
        return [float(any(agrees(text, right) for right in each)) for text, each in pairs]


class FormatOptions(Options):
    pattern: re.Pattern[str] = re.compile(r"(?s)<think>.*?</think>\s*<answer>.*?</answer>")
    """A regular expression for the whole answer, without the white space at its ends."""


class Format:
    """1 if the answer has a given form, and else 0."""

    options_model = FormatOptions

    def __init__(self, options: FormatOptions) -> None:
        self._pattern = options.pattern

    def __call__(self, completions: list[Any]) -> list[float]:
        texts = (_last_text(completion).strip() for completion in completions)
        return [float(bool(self._pattern.fullmatch(text))) for text in texts]


class ScorerOptions(Options):
    name: str
    """A run of the objective `reward-model`, or any sequence classifier with one label."""
    device: str = "cpu"
    """Where the first rank runs it, as in `cuda:7`."""


class Scorer:
    """A reward model's score of the prompt with its answer."""

    options_model = ScorerOptions

    def __init__(self, options: ScorerOptions) -> None:
        self._options = options

    @torch.no_grad()
    def __call__(
        self, prompts: list[Any], completions: list[Any], completion_ids: list[list[int]]
    ) -> list[float]:
        model, tokenizer = self._loaded
        scores = []
        for prompt, completion, ids in zip(prompts, completions, completion_ids, strict=True):
            is_ids = isinstance(prompt, list) and isinstance(prompt[0], int)
            read = prompt + ids if is_ids else _ids_of(tokenizer, prompt, completion)
            scores.append(float(model(torch.tensor([read], device=model.device)).logits[0, 0]))
        return scores

    @cached_property
    def _loaded(self) -> tuple[Any, Any]:
        import transformers

        name = self._options.name
        with tempfile.TemporaryDirectory() as scratch, without_bars(transformers.logging):
            is_run = checkpoint_in(as_path(name))
            folder = (
                export(name, Path(scratch))
                if is_run
                else Hub().fetch_model(name, "name", with_code=False)
            )
            try:
                model, report = transformers.AutoModelForSequenceClassification.from_pretrained(
                    folder, use_safetensors=True, output_loading_info=True
                )
            except (OSError, ValueError) as error:
                raise LightronError(
                    f"transformers cannot load {name}: {first_line(error)}"
                ) from None
            if report["missing_keys"] or model.config.num_labels != 1:
                raise LightronError(f"{name} is no sequence classifier with one label.")
            has_tokenizer = any(folder.glob("tokenizer*"))
            tokenizer = (
                transformers.AutoTokenizer.from_pretrained(folder) if has_tokenizer else None
            )
        return model.to(self._options.device).eval(), tokenizer


def _ids_of(tokenizer: Any, prompt: Any, completion: Any) -> list[int]:
    """As the form `pairs` makes them for training."""
    if tokenizer is None:
        raise LightronError("the reward model has no tokenizer to read text with.")
    if isinstance(prompt, str) and not tokenizer.chat_template:
        return tokenizer(prompt + completion + (tokenizer.eos_token or "")).input_ids
    if isinstance(prompt, str):
        prompt = [{"role": "user", "content": prompt}]
        completion = [{"role": "assistant", "content": completion}]
    return tokenizer.apply_chat_template(prompt + completion, return_dict=False)


BUNDLED: dict[str, Any] = {"exact-answer": ExactAnswer, "format": Format, "reward-model": Scorer}
