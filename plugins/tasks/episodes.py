"""An episode: a prompt, and all that follows it, over one turn or several."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from lightron_core.api.family import NO_TARGET
from lightron_core.api.sampling import Answer, Prompt


@dataclass(eq=False)
class Episode:
    prompt: Prompt
    seed: int = 0
    ids: list[int] = field(default_factory=list)
    """After the prompt: the model's tokens as they were sampled, and the replies between them."""
    logprobs: list[float | None] = field(default_factory=list)
    """The sampler's. None for a token that is not the model's own."""
    entropies: list[float] = field(default_factory=list)
    messages: list[dict[str, Any]] = field(default_factory=list)
    longest_turn: int = 0
    is_truncated: bool = False
    environment: Any = None
    """On the first rank: the user's object for this episode, if it has one."""

    def add_answer(self, answer: Answer) -> None:
        self.ids += answer.ids
        self.logprobs += answer.logprobs
        self.entropies += answer.entropies
        self.messages.append({"role": "assistant", "content": answer.text})
        self.longest_turn = max(self.longest_turn, len(answer.ids))
        self.is_truncated = answer.finish == "length"

    def add_reply(self, ids: Sequence[int], messages: Sequence[dict[str, Any]]) -> None:
        self.ids += ids
        self.logprobs += [None] * len(ids)
        self.messages += messages

    @property
    def length(self) -> int:
        return len(self.prompt.ids) + len(self.ids)

    @property
    def own_tokens(self) -> int:
        return len(self.logprobs) - self.logprobs.count(None)

    @property
    def turns(self) -> int:
        return sum(message["role"] == "assistant" for message in self.messages)

    @property
    def text(self) -> str:
        return "\n".join(str(message.get("content") or "") for message in self.messages)

    @property
    def completion(self) -> Any:
        """As in TRL: messages if the prompt is messages, and else text."""
        prompt = self.prompt.values["prompt"]
        is_chat = isinstance(prompt, list) and isinstance(prompt[0], dict)
        return self.messages if is_chat else self.text

    def as_example(self) -> dict[str, Any]:
        """Only the model's own tokens are targets."""
        logprobs = [*[None] * len(self.prompt.ids), *self.logprobs]
        ids = self.prompt.ids + self.ids
        return {
            "input_ids": ids,
            "labels": [NO_TARGET if p is None else n for n, p in zip(ids, logprobs, strict=True)],
            "old_logprobs": [each or 0.0 for each in logprobs],
            **({"images": self.prompt.attachments} if self.prompt.attachments else {}),
        }
