"""Messages for a receiver that cannot know what comes. They travel between hosts, so that reading
one never waits for a device.
"""

import json
import pickle
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightron_core.engine.group import Group, Handle

_HEADER_BYTES = 1024


def _header(number: int, tensors: Sequence[Tensor]) -> Tensor:
    shapes = [[str(tensor.dtype).removeprefix("torch."), *tensor.shape] for tensor in tensors]
    if len(text := json.dumps([number, shapes])) > _HEADER_BYTES:
        raise ValueError(f"{len(tensors)} tensors are too many for one shape header")
    return torch.frombuffer(bytearray(text.ljust(_HEADER_BYTES), "ascii"), dtype=torch.uint8)


def read_header(header: Tensor) -> tuple[int, list[Any]]:
    number, shapes = json.loads(header.numpy().tobytes())
    return number, shapes


def send_shapes(group: Group, peer: int, micro_batch: int, tensors: Sequence[Tensor]) -> Handle:
    """Tell `peer` the shapes and dtypes of `tensors`."""
    return group.exchange("shape", sends=[(peer, _header(micro_batch, tensors))])


def receive_shapes(group: Group, peer: int, micro_batch: int, device: torch.device) -> list[Tensor]:
    """Empty tensors on `device`, like those that `peer` gave to `send_shapes`."""
    header = _header(micro_batch, [])
    group.exchange("shape", receives=[(peer, header)]).wait()
    number, shapes = read_header(header)
    if number != micro_batch:
        raise RuntimeError(f"expected micro-batch {micro_batch} on {group.name}, but {number} came")
    return [torch.empty(shape, dtype=getattr(torch, d), device=device) for d, *shape in shapes]


def broadcast_value(group: Group, value: Any, purpose: str) -> Any:
    """The first rank's `value` on every rank: any Python value, with host tensors of any kind."""
    payload = bytearray(pickle.dumps(value))
    size = torch.tensor(len(payload))
    group.broadcast(size, 0, "shape").wait()
    if group.index:
        payload = bytearray(int(size))
    group.broadcast(torch.frombuffer(payload, dtype=torch.uint8), 0, purpose).wait()
    return pickle.loads(payload) if group.index else value
