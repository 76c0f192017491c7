"""Applies a whole stack in this one process, so that mistakes show before any rank starts."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist

from lightron_core.config import Config
from lightron_core.engine.stack import Stack
from lightron_core.engine.trainer import declare_layout
from lightron_core.errors import LightronError
from lightron_core.loading.source import ModelSource
from lightron_core.run.assembly import Assembly, assemble
from lightron_core.run.resuming import newest_manifest
from lightron_core.torch_private import start_silent_group


@contextmanager
def pretend_rank(rank: int, ranks: int) -> Iterator[None]:
    """Be one rank of many, on a backend that sends nothing."""
    if dist.is_initialized():
        raise LightronError(
            "this starts ranks of its own, so it cannot run within an Engine or a process group."
        )
    hook = sys.excepthook  # torch wraps it for each group
    start_silent_group(rank, ranks)
    try:
        yield
    finally:
        dist.destroy_process_group()
        sys.excepthook = hook


def dry_run(config: Config, source: ModelSource, ranks: int) -> Assembly:
    """The first rank's assembly. It takes no memory for the model."""
    with pretend_rank(0, ranks):
        return assemble(config, source, torch.device("cpu"), manifest=newest_manifest(config))


def default_ranks(config: Config) -> int:
    """What the sizes ask for. A plugin without one gets the GPUs that are left."""
    layout = declare_layout(Stack(config.plugins))
    gpus = 0 if config.training.device == "cpu" else torch.cuda.device_count()
    return layout.fewest_ranks(open_size=max(1, gpus // layout.fewest_ranks()))
