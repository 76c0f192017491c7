"""How Engines in a user's own program share its process group."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import torch.distributed as dist

from lightron_core.errors import LightronError
from lightron_core.run.world import World, torchrun_store, world_of
from lightron_core.torch_private import default_store


@dataclass
class _Sharing:
    begun: int = 0
    open: int = 0
    undo: ExitStack = field(default_factory=ExitStack)
    """What the last one to close must undo. It is empty if the program made the group."""
    has_failed: bool = False


_SHARINGS: WeakKeyDictionary[object, _Sharing] = WeakKeyDictionary()


@contextmanager
def joined(device: str, timeout: float) -> Iterator[World]:
    """The world of torchrun's variables, or of a process group that exists already."""
    if not dist.is_initialized():
        _start_group(device, timeout)
    if "gloo" not in dist.get_backend_config():
        raise LightronError("the process group needs the backend `cpu:gloo,cuda:nccl`.")
    sharing = _SHARINGS.setdefault(dist.group.WORLD, _Sharing())
    sharing.begun += 1
    sharing.open += 1
    store = dist.PrefixStore(f"engine-{sharing.begun}", default_store())
    world = world_of(store, quiet=False, owns_process=False)
    try:
        yield world
    except BaseException:
        sharing.has_failed = True
        raise
    finally:
        world.watchdog.end()
        sharing.open -= 1
        if not sharing.open:
            sharing.undo.close()


def _start_group(device: str, timeout: float) -> None:
    sharing = _Sharing()
    with ExitStack() as undo:
        if "GLOO_SOCKET_IFNAME" not in os.environ:
            undo.callback(os.environ.pop, "GLOO_SOCKET_IFNAME", None)
        undo.callback(setattr, sys, "excepthook", sys.excepthook)
        world_of(torchrun_store(timeout), quiet=True, owns_process=False).connect(device)
        undo.callback(_leave, sharing)
        sharing.undo = undo.pop_all()
    _SHARINGS[dist.group.WORLD] = sharing


def _leave(sharing: _Sharing) -> None:
    # After an error on one rank of several, waiting for the others could never end.
    if dist.is_initialized() and (dist.get_world_size() == 1 or not sharing.has_failed):
        dist.barrier()
        dist.destroy_process_group()
