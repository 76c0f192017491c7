"""What `communicate` and `schedule_step` do when no plugin answers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from lightron_core.engine.context import Context
from lightron_core.engine.group import Group, Handle, Request, Transfers
from lightron_core.engine.hookspecs import hookimpl
from lightron_core.engine.step import Step

# torch 2.13 renamed these two.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


@hookimpl(trylast=True)
def schedule_step(ctx: Context, step: Step) -> bool:
    [chunk] = ctx.chunks
    for index in range(len(step.batches)):
        step.forward(chunk, index)
        if step.training:
            step.backward(chunk, index)
    return True


@hookimpl(trylast=True)
def communicate(request: Request) -> Handle:
    group, source, target = request.group, request.input, request.output
    if source.is_cpu and request.operation in _DIRECT:
        return _DIRECT[request.operation](request)
    how: dict[str, Any] = {"group": group.process_group, "async_op": True}
    match request.operation:
        case "all_reduce":
            works = [dist.all_reduce(target, **how)]
        case "broadcast":
            works = [dist.broadcast(target, group.ranks[request.source], **how)]
        case "all_gather":
            works = [_all_gather(target, source, **how)]
        case "reduce_scatter":
            works = [_reduce_scatter(target, source, **how)]
        case "all_to_all":
            splits = list(request.output_splits), list(request.input_splits)
            works = [dist.all_to_all_single(target, source, *splits, **how)]
        case "exchange":
            works = _post(group, request.sends, request.receives)
    return _waiting_for(works, request)


def _post(group: Group, sends: Transfers, receives: Transfers, tag: int = 0) -> list[Any]:
    operations = [
        dist.P2POp(start, tensor, group.ranks[peer], group.process_group, tag)
        for start, pairs in ((dist.irecv, receives), (dist.isend, sends))
        for peer, tensor in pairs
        if tensor.numel()
    ]
    return dist.batch_isend_irecv(operations) if operations else []


def _waiting_for(
    works: list[Any], buffers: object, then: Callable[[], None] | None = None
) -> Handle:
    """The handle keeps `buffers` alive, since the transfers still use them."""

    def finish(kept_alive: object = buffers) -> None:
        for work in works:
            work.wait()
        if then:
            then()

    return Handle(finish)


# gloo's own all-gather goes through a second buffer, and its reduce-scatter is a full all-reduce.
# As messages between the ranks they copy less, and run without a worker thread.
_APART_FROM_EXCHANGES = 1  # a tag


def _gather_directly(request: Request) -> Handle:
    group, own = request.group, request.input
    parts = request.output.view(group.size, len(own))
    peers = [group.neighbour(steps) for steps in range(1, group.size)]
    sends = [(peer, own) for peer in peers]
    receives = [(peer, parts[peer]) for peer in peers]
    works = _post(group, sends, receives, _APART_FROM_EXCHANGES)
    parts[group.index].copy_(own)
    return _waiting_for(works, request)


def _scatter_directly(request: Request) -> Handle:
    group, total = request.group, request.output
    parts = request.input.view(group.size, len(total))
    peers = [group.neighbour(steps) for steps in range(1, group.size)]
    is_in_place = total.untyped_storage() is parts.untyped_storage()
    arriving = [torch.empty_like(total) if is_in_place else total]
    arriving += [torch.empty_like(total) for _ in peers[1:]]
    sends = [(peer, parts[peer]) for peer in peers]
    receives = list(zip(peers, arriving, strict=True))

    def add_up() -> None:
        torch.add(arriving[0], parts[group.index], out=total)
        for part in arriving[1:]:
            total.add_(part)

    return _waiting_for(_post(group, sends, receives, _APART_FROM_EXCHANGES), request, add_up)


_DIRECT = {"all_gather": _gather_directly, "reduce_scatter": _scatter_directly}
