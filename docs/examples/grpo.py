"""GRPO on Lightron's Engine: sample answers, score them, and make the better ones likelier.

    python docs/examples/grpo.py
    torchrun --nproc-per-node 2 docs/examples/grpo.py 'plugins=[tp]'

The toy task is to count on from a digit: after `7`, the best answer is `8 9 0 1`. Any key of
grpo.yaml can be changed on the command line, and the run is the same under every stack.
"""

import sys
from collections.abc import Iterable
from pathlib import Path

import torch
import transformers
from torch import Tensor

from lightron_core import Config, Engine, load_config

DIGITS, ANSWER_LENGTH = 10, 4
GROUP = 16  # answers to each prompt


def reward(prompt: list[int], answer: list[int]) -> float:
    """The share of the answer's digits that follow the one before."""
    before = [prompt[-1], *answer[:-1]]
    return sum((a + 1) % DIGITS == b for a, b in zip(before, answer, strict=True)) / len(answer)


class Sampler:
    """A copy of the model in transformers. A serving engine would take this class's place.

    There, `load` would pass the same (name, tensor) pairs to the server's weight update, and
    `sample` would be a request to it. Its log-probabilities then go in as `old_logprobs`.
    """

    def __init__(self, config: Config) -> None:
        settings = transformers.AutoConfig.for_model(**config.model.config)
        self._model = transformers.AutoModelForCausalLM.from_config(settings).eval()

    def load(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        own = self._model.state_dict()
        for name, tensor in weights:
            own[name].copy_(tensor)

    def sample(self, prompts: list[list[int]], seed: int) -> list[list[int]]:
        torch.manual_seed(seed)  # every rank must pass the engine the same examples
        ids = torch.tensor(prompts)
        how = {"do_sample": True, "top_k": 0, "max_new_tokens": ANSWER_LENGTH}
        rows = self._model.generate(ids, attention_mask=torch.ones_like(ids), **how)
        return rows[:, ids.shape[1] :].tolist()


def advantages_of(rewards: Tensor) -> list[float]:
    """How far each answer stands above the others to its prompt, in standard deviations."""
    groups = rewards.view(-1, GROUP)
    centred = groups - groups.mean(1, keepdim=True)
    return (centred / (groups.std(1, keepdim=True) + 1e-4)).flatten().tolist()


def train(config: Config) -> list[float]:
    """Returns each step's mean reward."""
    prompts = [[digit] for digit in range(DIGITS) for _ in range(GROUP)]
    sampler, history = Sampler(config), []
    with Engine(config) as engine:
        while engine.step < config.training.total_steps:
            sampler.load(engine.weights())
            answers = sampler.sample(prompts, seed=engine.step)
            rewards = torch.tensor(list(map(reward, prompts, answers)))
            examples = [
                {
                    "input_ids": prompt + answer,
                    "labels": [-100] * len(prompt) + answer,
                    "advantage": advantage,
                }
                for prompt, answer, advantage in zip(
                    prompts, answers, advantages_of(rewards), strict=True
                )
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
