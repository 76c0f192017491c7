"""GRPO as a loop of your own: sample answers, score them, and make the better ones likelier.

    python docs/examples/grpo.py
    torchrun --nproc-per-node 2 docs/examples/grpo.py 'plugins=[tp]'

The toy task is to count on from a digit: after `7`, the best answer is `8 9 0 1`. Any key of
grpo.yaml can be changed on the command line, and the run is the same under every stack.
"""

import sys
from pathlib import Path

import torch
from torch import Tensor

from lightron_core import Config, Engine, load_config

DIGITS, ANSWER_LENGTH = 10, 4
GROUP = 16  # answers to each prompt


def reward(prompt: int, answer: list[int]) -> float:
    """The share of the answer's digits that follow the one before."""
    before = [prompt, *answer[:-1]]
    return sum((a + 1) % DIGITS == b for a, b in zip(before, answer, strict=True)) / len(answer)


def advantages_of(rewards: Tensor) -> list[float]:
    """How far each answer stands above the others to its prompt, in standard deviations."""
    groups = rewards.view(-1, GROUP)
    centred = groups - groups.mean(1, keepdim=True)
    return (centred / (groups.std(1, keepdim=True) + 1e-4)).flatten().tolist()


def train(config: Config) -> list[float]:
    """Returns each step's mean reward."""
    prompts, history = [{"input_ids": [digit]} for digit in range(DIGITS)], []
    with Engine(config) as engine:
        while engine.step < config.training.total_steps:
            groups = engine.sample(prompts, ANSWER_LENGTH, n=GROUP, seed=engine.step)
            pairs = [(digit, answer.ids) for digit, group in enumerate(groups) for answer in group]
            rewards = torch.tensor([reward(*pair) for pair in pairs])
            examples = [
                {"input_ids": [digit, *answer], "advantage": advantage}
                for (digit, answer), advantage in zip(pairs, advantages_of(rewards), strict=True)
            ]
            engine.forward_backward(examples)
            engine.update()
            history.append(float(rewards.mean()))
            if engine.rank == 0 and engine.step % config.training.log_interval == 0:
                print(f"step {engine.step}: reward {history[-1]:.2f}", flush=True)
        engine.save()
    return history


if __name__ == "__main__":
    train(load_config(Path(__file__).with_suffix(".yaml"), sys.argv[1:]))
