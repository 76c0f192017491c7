"""Memory in real runs: ring attention, the pipeline schedules, and how near `plan` comes.

It is glibc's count of allocated bytes, read after every operator, so it owes nothing to `plan`.
"""

import ctypes
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from workloads import WORKLOADS, S, Workload, llama

from lightron_core.api.tools import RankData, RankModels
from lightron_core.config import Config
from lightron_core.testing import World, run_ranks
from lightron_plugins.commands.plan.machines import PRESETS
from lightron_plugins.commands.plan.planner import make_plan


class _MallocInfo(ctypes.Structure):
    _fields_ = [(f"field{number}", ctypes.c_size_t) for number in range(10)]


class Peak(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self._read = ctypes.CDLL(None).mallinfo2
        self._read.restype = _MallocInfo
        self.bytes = 0

    def allocated(self) -> int:
        info = self._read()
        return info.field4 + info.field7  # in blocks of their own, and on the heap

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        self.bytes = max(self.bytes, self.allocated())
        return result


def measure(world: World, config: Config) -> tuple[int, int]:
    """The peak of a step: in all, and without weights, gradients and optimizer state."""
    models = RankModels(world, config)
    peak = Peak()
    data = RankData(world, config, models)
    with peak:  # what libraries allocate at their first use is no tensor
        torch.ones(1024, 1024) @ torch.ones(1024, 1024)
    trainer = models.trainer
    empty = peak.allocated()
    peak.bytes = 0
    models.start_afresh()
    for entry in trainer.ctx.ledger.trained():
        trainer.optimizer.moments(entry)
    state = peak.allocated() - empty + sum(e.tensor.nbytes for e in trainer.ctx.ledger.trained())
    with peak:
        trainer.forward_backward(1, data.training_rows(1), config.training.global_batch_size)
    return peak.bytes - empty, peak.bytes - empty - state


def activations(work: Workload, plugins: str, ranks: int, folder: Path) -> float:
    return max(each for _, each in run_ranks(measure, ranks, work.config(folder, plugins))) / 2**20


def main(folder: Path) -> None:
    row = Workload(llama(1024, 256, 704, 4, 4, 2, tied=False), rows=1, micro_batch=1, length=8192)
    alone = activations(row, "", 1, folder)
    ring = activations(row, "cp-ring", 4, folder)
    print(
        f"One row of 8,192: {alone:.0f} MiB of activations alone, {ring:.0f} on a ring of 4: "
        f"{ring / alone:.2f}x"
    )

    for schedule in ("gpipe", "1f1b"):
        steps = {count: replace(row, rows=count, length=512) for count in (4, 8, 16)}
        peaks = {
            n: round(activations(work, f"pp: {{schedule: {schedule}}}", 2, folder))
            for n, work in steps.items()
        }
        print(f"{schedule}: MiB of activations by micro-batches: {peaks}")

    stacks = [
        (S, "ddp"),
        (S, "fsdp2"),
        (S, "tp: {sequence_parallel: true}"),
        (S, "recompute, cp-ring"),
        (S, "pp"),
        (WORKLOADS["M"], "ep, fsdp2"),
    ]
    for work, plugins in stacks:
        config = work.config(folder, plugins)
        planned = make_plan(config, 2, PRESETS["h100"])["peak_memory"]
        measured = max(peak for peak, _ in run_ranks(measure, 2, config))
        print(
            f"[{plugins}]: planned {planned / 2**20:.0f} MiB, measured "
            f"{measured / 2**20:.0f}: {planned / measured - 1:+.1%}"
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
