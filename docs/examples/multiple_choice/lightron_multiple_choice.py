"""A form for multiple-choice questions. Choose it with `dataset.form: multiple-choice`.

The record {"question": "2 + 2?", "choices": ["3", "4"], "answer": 1} becomes this prompt, and the
completion " B", which alone is learned:

    2 + 2?
    A. 3
    B. 4
    Answer:
"""

import json
from collections.abc import Mapping
from contextlib import suppress
from reprlib import repr as short
from string import ascii_uppercase as LETTERS
from typing import Any

from lightron_core.api import LightronError
from lightron_core.api.data import Cell, Rewriter


def from_cell(value: Any) -> Any:
    """A table such as a CSV file has lists and numbers as text."""
    if isinstance(value, Cell):
        with suppress(ValueError):  # it stays text, which `rewrite` refuses
            return json.loads(value)
    return value


class MultipleChoice(Rewriter):
    """A `question`, its `choices`, and the index of the `answer`, whose letter is learned."""

    api_version = 1
    columns = "question", "choices", "answer"

    def rewrite(self, values: Mapping[str, Any]) -> Mapping[str, Any]:
        # These errors name no record, since Lightron adds its place.
        question = values["question"]
        choices, answer = from_cell(values["choices"]), from_cell(values["answer"])
        if not isinstance(question, str) or not question.strip():
            raise LightronError(f"question is {short(question)}, expected text.")
        if not isinstance(choices, list) or not 2 <= len(choices) <= len(LETTERS):
            raise LightronError(f"choices is {short(choices)}, expected a list of 2 to 26.")
        if not all(isinstance(choice, str | int | float) for choice in choices):
            raise LightronError(f"choices is {short(choices)}, expected texts or numbers in it.")
        # Python would take True and -1 as indices, and the wrong letter would be learned.
        if type(answer) is not int or not 0 <= answer < len(choices):
            last = len(choices) - 1
            raise LightronError(f"answer is {short(answer)}, expected an index from 0 to {last}.")
        lines = [f"{LETTERS[index]}. {choice}" for index, choice in enumerate(choices)]
        prompt = "\n".join([question, *lines, "Answer:"])
        return {"prompt": prompt, "completion": f" {LETTERS[answer]}"}
