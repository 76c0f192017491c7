"""The machine under a rank: settings that make it faster, and what it has to give."""

import ctypes
import os
import resource
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import torch

# Dense bf16 matmul rates in TFLOP/s, from the makers' data sheets. The first match counts.
GPU_TFLOPS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H100": 989,
    "H200": 989,
    "A100": 312,
    "B200": 2250,
    "RTX 4090": 165,
}
_WITHOUT_BF16 = "AVX", "AVX512_CORE", "AVX512_CORE_VNNI"
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8


def _user_chose_threads() -> bool:
    """torchrun sets OMP_NUM_THREADS to 1 if the user has not, which leaves most cores idle."""
    if os.environ.get("OMP_NUM_THREADS") == "1" and "TORCHELASTIC_RUN_ID" in os.environ:
        with suppress(psutil.Error):  # its environment as it was when it started
            return "OMP_NUM_THREADS" in psutil.Process(os.getppid()).environ()
    return "OMP_NUM_THREADS" in os.environ


def tune_process(local_ranks: int, uses_cuda: bool) -> None:
    if not _user_chose_threads():
        cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
        torch.set_num_threads(max(1, cores // local_ranks))
    if uses_cuda or sys.platform != "linux":
        return
    with suppress(OSError):  # gloo's threads then wake without taking the core from each other
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    if Path("/sys/kernel/mm/transparent_hugepage").exists():
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # torch reads it at its first tensor
    with suppress(AttributeError):
        # glibc returns large blocks to the kernel, and each step would fault their pages in again.
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        libc.mallopt(_M_ARENA_MAX, 1)  # or each of gloo's threads would keep blocks of its own


def cpu_has_bf16() -> bool:
    """Whether it multiplies faster in bf16 than in fp32. Every CPU with AMX has this flag too."""
    limit = os.environ.get("ONEDNN_MAX_CPU_ISA", "").upper()  # bf16 matmuls go through oneDNN
    is_held_back = limit.startswith(("SSE", "AVX2")) or limit in _WITHOUT_BF16
    return bool(torch.cpu.get_capabilities().get("avx512_bf16")) and not is_held_back


def free_memory(device: torch.device) -> int:
    """What this rank could still take. On a CPU, the machine's ranks share it evenly."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return psutil.virtual_memory().available // int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    with suppress(OSError, StopIteration):
        # On Linux, getrusage also counts the peak of the process that started this one.
        lines = Path("/proc/self/status").read_bytes().splitlines()
        return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(b"VmHWM:"))
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """The device's known matmul rate, or else the best of a few measured products."""
    on_gpu = device.type == "cuda"
    if on_gpu and dtype == torch.bfloat16:
        name = torch.cuda.get_device_name(device)
        if known := next((peak for card, peak in GPU_TFLOPS.items() if card in name), None):
            return known * 1e12
    size = 4096 if on_gpu else 128 if dtype == torch.bfloat16 and not cpu_has_bf16() else 512
    left, right, product = torch.ones(3, size, size, dtype=dtype, device=device)
    times = []
    for _ in range(8):
        start = time.perf_counter()
        torch.mm(left, right, out=product)[0, 0].item()
        times.append(time.perf_counter() - start)
    return 2 * size**3 / min(times)
