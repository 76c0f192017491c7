"""From a step's rewards to each answer's advantage. All arrays are [prompts, group]."""

import numpy as np

from lightron_plugins.tasks.options import RolloutOptions


def penalised(rewards: np.ndarray, lengths: np.ndarray, options: RolloutOptions) -> np.ndarray:
    if not (penalty := options.overlong_penalty):
        return rewards
    excess = lengths - (options.max_new_tokens - penalty.tokens)
    return rewards - penalty.weight * (excess / penalty.tokens).clip(0, 1)


def advantages_of(rewards: np.ndarray, options: RolloutOptions) -> np.ndarray:
    if options.advantage == "reward" or not options.reward:
        return rewards
    size = rewards.shape[1]
    centred = rewards - rewards.mean(1, keepdims=True)
    if options.advantage == "grpo":
        return centred / (rewards.std(1, ddof=1, keepdims=True) + 1e-4)
    return centred * size / (size - 1) if options.advantage == "rloo" else centred


def kept_answers(
    rewards: np.ndarray, is_truncated: np.ndarray, options: RolloutOptions
) -> np.ndarray:
    kept = ~(is_truncated & options.drop_truncated)
    return kept & ~(are_equal(rewards)[:, None] & options.drop_equal_groups)


def are_equal(rewards: np.ndarray) -> np.ndarray:
    return (rewards == rewards[:, :1]).all(1)


def averaging_weights(lengths: np.ndarray, kept: np.ndarray, options: RolloutOptions) -> np.ndarray:
    """A step's loss is a mean over its tokens. Advantages times these make it another mean."""
    average = options.average or ("constant" if options.advantage == "dr-grpo" else "token")
    if average == "token" or not kept.any():
        return np.ones(lengths.shape)
    divisors = lengths if average == "answer" else np.full_like(lengths, options.max_new_tokens)
    return lengths[kept].mean() / divisors
