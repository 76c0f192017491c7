"""What answers the model between its turns: the user's tools, and the user's environment.

The model's own tokens are never tokenised again. A reply gets the tokens that the chat template
puts between the end of one answer and the start of the next.
"""

import json
import re
from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import partial
from typing import Any, NamedTuple

from lightron_core.api import Component, LightronError, first_line, import_object
from lightron_core.api.sampling import Prompt, PromptReader
from lightron_plugins.tasks.episodes import Episode
from lightron_plugins.tasks.options import RolloutOptions
from lightron_plugins.tasks.user_code import Overdue, accepted_by, outcomes_of, what_went_wrong

Message = dict[str, Any]
_TAGGED_CALL = re.compile(r"<tool_call>((?:(?!<tool_call>).)*?)</tool_call>", re.DOTALL)
_FOR_TEMPLATE = "chat_template_kwargs", "enable_thinking", "reasoning_effort", "documents"


class Reply(NamedTuple):
    ids: list[int]
    messages: list[Message]
    calls: list[Message]
    """Those of the turn that it replies to."""


class Replier:
    def __init__(self, task: Component, options: RolloutOptions) -> None:
        self._task, self._seconds = task, options.timeout
        self._environment = options.environment and self._load("environment", options.environment)
        tools = [self._load("tools", name) for name in options.tools]
        self._tools = {tool.__name__: tool for tool in tools}
        self._schemas = list(map(self._schema_of, tools))

    @property
    def has_any(self) -> bool:
        return bool(self._environment or self._tools)

    def with_tools(self, prompts: list[Prompt], reader: PromptReader) -> list[Prompt]:
        """The prompts as the chat template writes them when it is told of the tools."""
        if not self._tools:
            return prompts
        records = [
            _for_template(each)
            | {"prompt": each.values["prompt"], "tools": self._schemas}
            | ({"images": list(each.attachments.values())} if each.attachments else {})
            for each in prompts
        ]
        told = [
            old._replace(ids=new.ids, attachments=new.attachments)
            for old, new in zip(prompts, reader.read(records), strict=True)
        ]
        if told[0].ids == prompts[0].ids and not prompts[0].values.get("tools"):
            raise self._task.error(
                "tools: the prompts do not mention them. They need text or messages, and a chat "
                "template that prints tools; name one in dataset.chat_template."
            )
        return told

    def make_environments(self, episodes: Sequence[Episode]) -> None:
        if isinstance(kind := self._environment, type):
            outcomes = outcomes_of([kind] * len(episodes), self._seconds)
            for episode, outcome in zip(episodes, outcomes, strict=False):
                if isinstance(outcome, BaseException):
                    raise self._failure("the environment", outcome, episode)
                episode.environment = outcome

    def reply(
        self, episodes: Sequence[Episode], turns: Sequence[list[int]], reader: PromptReader
    ) -> list[Reply | None]:
        """For each episode and the ids of its latest turn: a reply, or None where it ends."""
        calls = [self._calls_in(ids, reader) for ids in turns]
        results = self._use_tools(episodes, calls)
        others = [each for each, own in zip(episodes, calls, strict=True) if not own]
        results |= self._ask_environment(others, dict(zip(episodes, turns, strict=True)))
        return [
            None if results.get(each) is None else self._as_reply(each, results[each], own, reader)
            for each, own in zip(episodes, calls, strict=True)
        ]

    def _load(self, key: str, name: str) -> Callable[..., Any]:
        try:
            found = import_object(name) if ":" in name else None
        except LightronError as error:
            raise self._task.error(f"{key}: {error}") from None
        if not callable(found):
            raise self._task.error(f"{key}: {name} is no function. Write `file.py:function`.")
        return found

    def _schema_of(self, tool: Callable[..., Any]) -> Any:
        from transformers.utils import get_json_schema

        try:
            return get_json_schema(tool)
        except Exception as error:  # it has kinds of its own for hints and for docstrings
            raise self._task.error(f"tools: {first_line(error)}") from None

    def _calls_in(self, ids: list[int], reader: PromptReader) -> list[Message]:
        """JSON objects with a name: each within `<tool_call>` tags, or one as the whole turn."""
        if not self._tools or not reader.tokenizer:
            return []
        tagged = _TAGGED_CALL.findall(reader.tokenizer.full.decode(ids))
        calls = []
        for text in tagged or [reader.text(ids) or ""]:
            try:
                call = json.loads(text)
            except (ValueError, RecursionError):
                continue
            if isinstance(call, dict) and isinstance(name := call.get("name"), str):
                arguments = call.get("arguments", call.get("parameters", {}))
                calls.append(
                    {"type": "function", "function": {"name": name, "arguments": arguments}}
                )
        return calls

    def _use_tools(
        self, episodes: Sequence[Episode], calls: list[list[Message]]
    ) -> dict[Episode, Any]:
        """A call that fails is the model's mistake, and it is told of it."""

        def use(name: str, arguments: Any) -> Any:
            if name not in self._tools:
                raise LookupError(f"there is no tool {name}")
            return self._tools[name](**deepcopy(arguments))

        pairs = zip(episodes, calls, strict=True)
        wanted = [(episode, call["function"]) for episode, own in pairs for call in own]
        outcomes = outcomes_of([partial(use, **call) for _, call in wanted], self._seconds)
        replies: dict[Episode, Any] = {}
        for (episode, call), outcome in zip(wanted, outcomes, strict=False):
            if isinstance(outcome, Overdue):
                raise self._failure(f"the tool {call['name']}", outcome, episode)
            if isinstance(outcome, BaseException):
                outcome = f"{type(outcome).__name__}: {outcome}"
            # The model's JSON may have spelt half a character, which no tokenizer reads.
            name, text = (
                str(each).encode(errors="replace").decode() for each in (call["name"], outcome)
            )
            message = {"role": "tool", "name": name, "content": text}
            replies.setdefault(episode, []).append(message)
        return replies

    def _ask_environment(
        self, episodes: Sequence[Episode], turns: dict[Episode, list[int]]
    ) -> dict[Episode, Any]:
        if not (environment := self._environment):
            return {}

        def ask(episode: Episode) -> Any:
            function = environment if episode.environment is None else episode.environment
            latest = {
                "completion": episode.messages[-1]["content"],
                "completion_ids": turns[episode],
            }
            keywords = episode.prompt.values | latest | {"messages": episode.messages}
            return function(**accepted_by(function, deepcopy(keywords)))

        outcomes = outcomes_of([partial(ask, episode) for episode in episodes], self._seconds)
        for episode, outcome in zip(episodes, outcomes, strict=False):
            if isinstance(outcome, BaseException):
                raise self._failure("the environment", outcome, episode)
        return dict(zip(episodes, outcomes, strict=True))

    def _as_reply(
        self, episode: Episode, given: Any, calls: list[Message], reader: PromptReader
    ) -> Reply:
        try:
            if isinstance(given, list) and given and all(type(each) is int for each in given):
                ids = reader.read([{"input_ids": given}])[0].ids
                return Reply(ids, [{"role": "user", "content": reader.text(ids)}], calls)
            messages = [{"role": "user", "content": given}] if isinstance(given, str) else given
            if not (isinstance(messages, list) and messages and isinstance(messages[0], dict)):
                raise LightronError(f"it gave {given!r:.60}, not text, messages, ids or None")
            return Reply(_ids_of(messages, episode, calls, reader), messages, calls)
        except LightronError as error:
            raise self._failure("the reply", error, episode) from None

    def _failure(self, what: str, error: BaseException, episode: Episode) -> LightronError:
        cause = what_went_wrong(error, self._seconds)
        return self._task.error(f"for the prompt at {episode.prompt.place}, {what} {cause}.")


def _for_template(prompt: Prompt) -> dict[str, Any]:
    return {name: prompt.values[name] for name in _FOR_TEMPLATE if name in prompt.values}


def _ids_of(
    messages: list[Message], episode: Episode, calls: list[Message], reader: PromptReader
) -> list[int]:
    """They are read off a short made-up conversation, since the model's text may hold anything."""
    if not reader.tokenizer:
        raise LightronError("it is text, and the model has no tokenizer")
    if not reader.form.stop_tokens():  # no template is in use
        text = "".join(str(message.get("content") or "") for message in messages)
        return [int(each) for each in reader.tokenizer.encode([text])[0]]
    question = {"role": "user", "content": "a"}
    answer: Message = {"role": "assistant", "content": "b"}
    if calls:
        call = {"type": "function", "function": {"name": "b", "arguments": {}}}
        answer = {"role": "assistant", "content": "", "tool_calls": [call]}
    talks = [question], [question, answer, *messages]
    asked, whole = reader.read([_for_template(episode.prompt) | {"messages": t} for t in talks])
    pairs = enumerate(zip(asked.ids, whole.ids, strict=False))
    start = next((n for n, (a, b) in pairs if a != b), len(asked.ids))
    stop_ids = reader.stop_ids()
    end = next((n for n in range(start, len(whole.ids)) if whole.ids[n] in stop_ids), None)
    if end is None:
        raise LightronError("the chat template ends an answer with no token that stops the model")
    return whole.ids[end + 1 if episode.ids[-1] in stop_ids else end :]
