"""From a step's rewards to each answer's advantage.

All arrays are [prompts, group]. An answer that no function has judged has the reward NaN.
"""

import numpy as np

from lightron_plugins.tasks.options import RolloutOptions


def overlong_penalties(lengths: np.ndarray, options: RolloutOptions) -> np.ndarray:
    """`lengths` are those of each episode's longest turn."""
    if not (penalty := options.overlong_penalty):
        return np.zeros(lengths.shape)
    excess = lengths - (options.max_new_tokens - penalty.tokens)
    return penalty.weight * (excess / penalty.tokens).clip(0, 1)


def advantages_of(rewards: np.ndarray, options: RolloutOptions) -> np.ndarray:
    """As in TRL, an answer without a reward gets 0, and does not count for its group."""
    judged = np.ma.masked_invalid(rewards)
    if options.advantage == "reward" or not options.reward:
        return judged.filled(0)
    centred, size = judged - judged.mean(1, keepdims=True), judged.count(1, keepdims=True)
    if options.advantage == "grpo":
        centred = centred / (deviations(rewards)[:, None] + 1e-4)
    elif options.advantage == "rloo":
        centred = centred * size / np.maximum(size - 1, 1)
    return centred.filled(0)


def deviations(rewards: np.ndarray) -> np.ndarray:
    """Each group's unbiased one."""
    return np.ma.masked_invalid(rewards).std(1, ddof=1).filled(0)


def are_equal(rewards: np.ndarray) -> np.ndarray:
    return np.ma.masked_invalid(rewards).ptp(1).filled(0) == 0


def kept_answers(
    rewards: np.ndarray, is_truncated: np.ndarray, options: RolloutOptions
) -> np.ndarray:
    kept = ~(is_truncated & options.drop_truncated)
    return kept & ~(are_equal(rewards)[:, None] & options.drop_equal_groups)


def groups_by_update(kept: np.ndarray, options: RolloutOptions) -> list[np.ndarray]:
    groups = np.flatnonzero(kept.any(1))
    return np.array_split(groups, min(options.minibatches, len(groups))) if len(groups) else []


def averaging_weights(lengths: np.ndarray, kept: np.ndarray, options: RolloutOptions) -> np.ndarray:
    """An update's loss is a mean over its tokens. Advantages times these make it another mean."""
    weights = np.ones(lengths.shape)
    average = options.average or ("constant" if options.advantage == "dr-grpo" else "token")
    if average != "token":
        for groups in groups_by_update(kept, options):
            divisors = lengths[groups] if average == "answer" else options.max_new_tokens
            weights[groups] = lengths[groups][kept[groups]].mean() / divisors
    return weights
