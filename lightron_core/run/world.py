"""This process among the job's ranks: joining them, and agreeing on small things."""

import math
import os
import secrets
import socket
import time
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist

from lightron_core.console import Console
from lightron_core.engine.mesh import NEVER
from lightron_core.errors import LightronError, counted, first_line
from lightron_core.run.machine import tune_process
from lightron_core.run.network import choose_interface
from lightron_core.run.watchdog import StallTimer, Watchdog


@dataclass
class World:
    """One of the job's processes."""

    rank: int
    size: int
    local_rank: int
    local_size: int
    node: str
    store: dist.Store
    watchdog: Watchdog
    owns_process: bool = True
    """False in a user's own program, whose settings stay as they are."""

    @cached_property
    def console(self) -> Console:
        """It is silent on all ranks but the first."""
        return Console(silent=self.rank > 0)

    @property
    def machines(self) -> int:
        return math.ceil(self.size / self.local_size)

    def connect(self, device: str) -> torch.device:
        """Start torch.distributed. Host tensors always go through gloo, CUDA's through NCCL."""
        uses_cuda = device == "cuda" or (device == "auto" and torch.cuda.is_available())
        if uses_cuda and self.local_size > torch.cuda.device_count():
            gpus = torch.cuda.device_count()
            raise LightronError(
                f"training.device: this machine has {counted(gpus, 'GPU')} for "
                f"{counted(self.local_size, 'rank')}. Set `training.device: cpu`"
                f"{', or start fewer' if gpus else ''}."
            )
        if self.owns_process:
            tune_process(self.local_size, uses_cuda)
        if uses_cuda:
            torch.cuda.set_device(self.local_rank)
        if not dist.is_initialized():
            if self.size > self.local_size:
                choose_interface(self.store, self.rank, self.size)
            dist.init_process_group(
                "cpu:gloo,cuda:nccl" if uses_cuda else "gloo",
                store=dist.PrefixStore("torch", self.store),
                rank=self.rank,
                world_size=self.size,
                timeout=NEVER,
            )
        return torch.device("cuda", self.local_rank) if uses_cuda else torch.device("cpu")

    def gather(self, value: Any) -> list[Any]:
        """Every rank's `value`. It waits as long as it takes, so it also serves as a barrier."""
        values = [None] * self.size
        dist.all_gather_object(values, value)
        return values


def world_of(store: dist.Store, quiet: bool, owns_process: bool = True) -> World:
    """The world that torchrun's environment variables describe; without them, one process."""
    rank = int(os.environ.get("RANK", 0))
    size = int(os.environ.get("WORLD_SIZE", 1))
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    local_size = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    node = os.environ.get("GROUP_RANK") or socket.gethostname()
    if dist.is_initialized():
        rank = dist.get_rank()
        size = dist.get_world_size()
    watchdog = Watchdog(store, rank, size, quiet)
    if owns_process and size > 1:
        watchdog.start()
    return World(rank, size, local_rank, local_size, node, store, watchdog, owns_process)


def torchrun_store(timeout: float) -> dist.Store:
    """The job's store, once all ranks have come to it."""
    if "MASTER_ADDR" not in os.environ or "RANK" not in os.environ:
        return dist.HashStore()
    rank = int(os.environ["RANK"])
    size = int(os.environ.get("WORLD_SIZE", 1))
    host = os.environ["MASTER_ADDR"]
    port = int(os.environ.get("MASTER_PORT", 29500))
    serves = rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    try:
        store = dist.TCPStore(
            host, port, size, serves, timedelta(seconds=timeout), False, multi_tenant=True
        )
        store.set_timeout(NEVER)
        return dist.PrefixStore(_agree_on_attempt(store, rank, size, timeout), store)
    except dist.DistError as error:
        raise LightronError(
            f"rank {rank} cannot reach the job's store at {host}:{port}: {first_line(error)}"
        ) from None


def _agree_on_attempt(store: dist.Store, rank: int, size: int, timeout: float) -> str:
    """A fresh name for this start, since torchrun's store keeps the keys of earlier ones."""
    if rank == 0:
        store.set("lightron/attempt", f"{secrets.token_hex(8)}/{size}")
    attempt = ""
    has_joined = False
    waiting = StallTimer()
    while waiting.seconds(attempt) < timeout:
        latest = store.get("lightron/attempt").decode() if store.check(["lightron/attempt"]) else ""
        if latest != attempt:
            attempt = latest  # an earlier one is full already, or has lost its first rank
            has_joined = store.add(f"{attempt}/joined", 1) <= int(attempt.partition("/")[2])
            store.set(f"{attempt}/joined/{rank}", "")
        if rank == 0 and store.add(f"{attempt}/joined", 0) == size:
            store.set(f"{attempt}/begun", "")
        if has_joined and store.check([f"{attempt}/begun"]):
            return attempt
        time.sleep(0.02)
    absent = [
        str(n) for n in range(size) if has_joined and not store.check([f"{attempt}/joined/{n}"])
    ]
    raise LightronError(
        f"the run hangs: rank {', '.join(absent or ['0'])} never came in {timeout:.0f} s of "
        "set-up (see training.hang_timeout)."
    )
