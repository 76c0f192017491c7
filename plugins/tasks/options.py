"""The keys of `rollouts`."""

from typing import Literal, Self

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from lightron_core.api import Options
from lightron_core.api.sampling import OWN_SAMPLER, SamplingOptions
from lightron_core.api.tools import PluginChoice
from lightron_plugins.tasks.rewards import RewardChoices


class OverlongPenalty(Options):
    """DAPO's: the reward falls evenly over the last tokens before `max_new_tokens`."""

    tokens: PositiveInt
    """How many those are."""
    weight: PositiveFloat = 1.0
    """What an answer of the full length loses."""


class RolloutOptions(SamplingOptions):
    reward: RewardChoices = []  # noqa: RUF012
    """`file.py:function` or a bundled one, or a list of those. Each may have a `weight`."""
    group_size: PositiveInt = 8
    """Answers to each prompt."""
    temperature: PositiveFloat = 1.0
    """Logits are divided by it, in sampling and in the objective."""
    advantage: Literal["grpo", "dr-grpo", "rloo", "reward"] = "grpo"
    """The reward less its group's mean, over the deviation; without that; less the others' mean;
    or the reward itself.
    """
    average: Literal["token", "answer", "constant"] | None = None
    """The loss is a mean over tokens, over answers' means, or a sum over `max_new_tokens` an
    answer. By default it is `constant` for `dr-grpo`, and else `token`.
    """
    drop_equal_groups: bool = False
    """Leave out a group whose rewards are all the same."""
    drop_truncated: bool = False
    """Leave out an answer that the length limit has cut. It still counts for its group's mean."""
    overlong_penalty: OverlongPenalty | None = None
    """Lower the reward of answers that come near `max_new_tokens`."""
    minibatches: PositiveInt = 1
    """Share a step's groups out among this many updates."""
    passes: PositiveInt = 1
    """Go through them this many times."""
    environment: str | None = None
    """`file.py:name` of a function, or a class, that replies to each of the model's turns."""
    tools: tuple[str, ...] = ()
    """`file.py:function` for each one that the model may call."""
    max_turns: PositiveInt = 8
    """With an environment or tools: the model's turns in an episode. Each has `max_new_tokens`."""
    sampler: PluginChoice = PluginChoice.model_validate(OWN_SAMPLER)
    """What writes the answers: a name, or one name with its options."""
    importance_cap: PositiveFloat = 3.0
    """For a server: the most that a token's importance weight may be."""
    timeout: PositiveFloat = 300
    """Seconds that one call of a reward, an environment or a tool may take."""
    show_every: NonNegativeInt | None = None
    """Steps between answers on the console; by default `training.log_interval`. 0 shows none."""
    save_every: NonNegativeInt = 1
    """Steps between files in `output_dir/rollouts`. 0 writes none."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.reward and self.group_size == 1 and self.advantage != "reward":
            raise ValueError("an advantage compares a group's answers. Raise `group_size`")
        changed = self.model_dump(exclude_defaults=True)
        for key in ("advantage", "average", "drop_equal_groups", "overlong_penalty"):
            if key in changed and not self.reward:
                raise ValueError(f"`{key}` needs a `reward`")
        if "max_turns" in changed and not (self.environment or self.tools):
            raise ValueError("`max_turns` needs an `environment` or `tools`")
        if self.overlong_penalty and self.overlong_penalty.tokens > self.max_new_tokens:
            raise ValueError("`overlong_penalty.tokens` is more than `max_new_tokens`")
        return self
