"""For a config with `rollouts`: answers to made-up prompts, which must be those of one process."""

import random

import numpy as np
import torch
from torch import Tensor

from lightron_core.api.family import NO_TARGET, Model
from lightron_core.api.sampling import OWN_SAMPLER, SAMPLERS, Query, SamplingOptions
from lightron_core.api.tools import Trainer, World, target_logprobs

_PROMPTS, _GROUP = 5, 3


class Answers:
    def __init__(self, world: World, trainer: Trainer[Model], vocab: int, asked: SamplingOptions):
        self._world, self._trainer, self._options = world, trainer, asked
        self._sampler = SAMPLERS.make(OWN_SAMPLER, "verify")
        self._sampler.set_up(trainer, world)
        training = trainer.ctx.config.training
        rng, room = random.Random(training.seed), max(1, min(20, training.seq_length // 2))
        self._queries = [
            Query(
                [rng.randrange(vocab) for _ in range(rng.randint(1, room))],
                [rng.getrandbits(63) for _ in range(_GROUP)],
                rng.randint(1, room),
                frozenset(),  # so that both sides have as many tokens
            )
            for _ in range(_PROMPTS)
        ]

    def sample(self, by_trainer: bool) -> tuple[Tensor, Tensor]:
        """All their ids, and their log-probabilities: the sampler's or the trainer's."""
        groups = self._sampler.start(self._queries, self._options)()
        pairs = [(q.ids, a) for q, group in zip(self._queries, groups, strict=True) for a in group]
        ids = torch.tensor([n for _, answer in pairs for n in answer.ids], dtype=torch.float64)
        # Where a document's whole length decides how its start is computed, the two must differ.
        if by_trainer and not getattr(self._trainer.model, "length_borders", ()):
            rows = [_row(prompt, answer.ids) for prompt, answer in pairs]
            found = target_logprobs(self._trainer, self._world, rows, self._options.temperature)
            return ids, torch.cat(found).double()
        return ids, ids.new_tensor([each for _, answer in pairs for each in answer.logprobs])


def _row(prompt: list[int], answer: list[int]) -> dict[str, np.ndarray]:
    ids = np.array(prompt + answer[:-1])
    targets = np.array([NO_TARGET] * (len(prompt) - 1) + answer)
    return {"input_ids": ids, "targets": targets, "positions": np.arange(len(ids))}
