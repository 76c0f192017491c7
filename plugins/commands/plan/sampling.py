"""What `rollouts` add to a plan: the memory of the answers' states."""

import math
from types import SimpleNamespace
from typing import Any, cast

import torch
from torch import Tensor

from lightron_core import Config
from lightron_core.api import Console
from lightron_core.api.sampling import SAMPLERS, rollouts_of
from lightron_core.api.tools import ModelSource, Stack, World, assemble, pretend_rank
from lightron_plugins.commands.plan.meter import Meter
from lightron_plugins.commands.plan.rehearsal import Metered, SilentNetwork


def with_answers_as_rows(config: Config) -> Config:
    """One update's rows: an answer to each prompt, as often as a group has them."""
    if not (task := rollouts_of(config)):
        return config
    prompts = math.ceil(config.training.global_batch_size / task.options.minibatches)
    return config.changed(training={"global_batch_size": prompts * task.options.group_size})


def plan_sampling(
    config: Config, answers: int, source: ModelSource, firsts: list[int], ranks: int
) -> dict[str, int]:
    """Of the fullest rank, for answers that fill their rows. `firsts` has a rank of each stage."""
    headers: dict[int, Tensor] = {}
    sizes = [_state_bytes(config, answers, source, rank, ranks, headers) for rank in firsts]
    one, most = map(max, zip(*sizes, strict=True))
    return {"answers": answers, "state_of_one": one, "states": most}


def _state_bytes(
    config: Config, answers: int, source: ModelSource, rank: int, ranks: int, headers: Any
) -> tuple[int, int]:
    task, network, meter = rollouts_of(config), SilentNetwork(headers), Meter()
    assert task
    world = SimpleNamespace(rank=rank, gather=lambda own: [own], console=Console(silent=True))
    with pretend_rank(rank, ranks):
        stack = Stack(config.plugins, network, Metered(meter, network.traffic, abridges=False))
        trainer = assemble(config, source, torch.device("cpu"), stack=stack).trainer
        with meter:
            trainer.allocate()
        sampler = SAMPLERS.make(task.options.sampler, "rollouts.sampler")
        sampler.set_up(trainer, cast(World, world))
        length = config.training.seq_length
        return sampler.reserved_bytes(1, length), sampler.reserved_bytes(answers, length)
