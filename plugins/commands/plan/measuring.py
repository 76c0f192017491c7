"""The machine that the ranks are on, as `plan` describes one."""

import platform
from collections.abc import Callable
from statistics import median_low

import torch
import torch.distributed as dist

from lightron_core.api.tools import World, host_memory, peak_flops
from lightron_plugins.commands.link_timing import MESSAGE_BYTES, best_seconds
from lightron_plugins.commands.plan.machines import Machine

_CPU_EFFICIENCY = 0.7
_BYTES_OF_A_PROCESS = 512 << 20  # Python and the libraries


def device_name(device: torch.device) -> str:
    return (
        torch.cuda.get_device_name(device) if device.type == "cuda" else f"{platform.machine()} CPU"
    )


def measure_machine(world: World, device: torch.device, dtype: torch.dtype) -> Machine:
    """All ranks call it, and get the same. It has the least memory, and the middle of each rate."""
    nodes = world.gather(world.node)
    neighbours = [rank for rank, node in enumerate(nodes) if node == world.node]
    devices = min(world.gather(len(neighbours)))
    message = torch.zeros(MESSAGE_BYTES[device.type], dtype=torch.uint8, device=device)
    arriving = torch.empty_like(message)

    def rate(move: Callable[[], object]) -> float:
        """In GB/s."""
        return message.nbytes / best_seconds(move, arriving) / 1e9

    def round_a_ring(ring: list[int], distance: int) -> None:
        at = ring.index(world.rank)
        send = dist.P2POp(dist.isend, message, ring[(at + distance) % len(ring)])
        receive = dist.P2POp(dist.irecv, arriving, ring[at - distance])
        for work in dist.batch_isend_irecv([send, receive]):
            work.wait()

    dist.all_reduce(arriving[:1])  # NCCL connects at its first call, which takes every rank
    own = {"memory_gb_per_s": 2 * rate(lambda: arriving.copy_(message))}
    own["tflops"] = peak_flops(device, dtype) / 1e12
    inner = rate(lambda: round_a_ring(neighbours, 1)) if devices > 1 else None
    everyone = list(range(world.size))
    outer = rate(lambda: round_a_ring(everyone, devices)) if world.size > devices else None
    own["inner_gb_per_s"] = inner or outer or own["memory_gb_per_s"]
    own["outer_gb_per_s"] = outer or own["inner_gb_per_s"]
    on_host = host_memory(len(neighbours))
    if device.type == "cuda":
        memory = torch.cuda.get_device_properties(device).total_memory
    else:
        memory = max(1 << 20, on_host // len(neighbours) - _BYTES_OF_A_PROCESS)
        own["efficiency"] = _CPU_EFFICIENCY
    rates, memories, hosts = zip(*world.gather((own, memory, on_host)), strict=True)
    found = {key: median_low(each[key] for each in rates) for key in own}
    found |= {"memory_gib": min(memories) / 2**30, "host_gib": min(hosts) / 2**30}
    return Machine(devices=devices, **{key: float(f"{each:.3g}") for key, each in found.items()})
