"""Sums of gradients in flat buckets, and the norm that counts each element once."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor

from lightron_core.engine.context import Context
from lightron_core.engine.dispatch import event
from lightron_core.engine.group import Group, Handle
from lightron_core.engine.layout import TOKENS, Axis
from lightron_core.engine.ledger import Entry, Role
from lightron_core.engine.mesh import Mesh
from lightron_core.torch_private import copy_all


@dataclass(eq=False)
class _Bucket:
    group: Group
    entries: list[Entry]
    flat: Tensor | None = None
    views: list[Tensor] = field(default_factory=list)
    missing: int = 0


class GradientSum:
    """Claims the sums over the partial axes that `over` accepts, and carries them out in buckets.

    Make it in `wrap_model`. In each step call `prepare`, then `add` for all entries, then `wait`.
    """

    def __init__(
        self, ctx: Context, over: Callable[[Axis], bool], bucket_bytes: int = 32 << 20
    ) -> None:
        claimed = {}
        for entry in reversed(list(ctx.ledger)):  # the order in which backward finishes them
            if entry.trainable and (axes := [a for a in entry.axes(Role.PARTIAL) if over(a)]):
                entry.mark(Role.COPIED, axes)
                claimed[entry] = axes
        self._buckets = _buckets_of(ctx.mesh, claimed, bucket_bytes)
        self._bucket_of = {entry: bucket for bucket in self._buckets for entry in bucket.entries}
        self._handles: list[Handle] = []

    def prepare(self) -> None:
        """Point the gradients at their zeroed buckets, so that backward accumulates in place."""
        self.wait()  # a pass that raised may have left sums in flight
        for bucket in self._buckets:
            if bucket.flat is None:
                sizes = [entry.box.numel for entry in bucket.entries]
                bucket.flat = bucket.entries[0].tensor.new_empty(sum(sizes))
                parts = zip(bucket.flat.split(sizes), bucket.entries, strict=True)
                bucket.views = [part.view(entry.box.sizes) for part, entry in parts]
            bucket.flat.zero_()
            bucket.missing = len(bucket.entries)
            for entry, view in zip(bucket.entries, bucket.views, strict=True):
                entry.tensor.grad = view

    def add(self, entries: Iterable[Entry]) -> None:
        """Note that these gradients are final, and start the sum of each bucket that is full."""
        for entry in entries:
            if bucket := self._bucket_of.get(entry):
                bucket.missing -= 1
                if not bucket.missing:
                    self._start(bucket)

    def add_all(self) -> None:
        for bucket in self._buckets:
            self._start(bucket)

    def wait(self) -> None:
        while self._handles:
            self._handles.pop(0).wait()

    def _start(self, bucket: _Bucket) -> None:
        assert bucket.flat is not None
        for entry, view in zip(bucket.entries, bucket.views, strict=True):
            if entry.tensor.grad is not view and entry.tensor.grad is not None:
                view.copy_(entry.tensor.grad)  # another plugin made it elsewhere
            entry.tensor.grad = view
        self._handles.append(bucket.group.all_reduce(bucket.flat, "gradient"))


class GradientCopies:
    """Gives all copies of a weight the first one's gradient, where their sums may differ in bits.

    The order of a sum can depend on the group, and on an element's place in the buffer. A norm's
    weight under `tp` is summed by each `tp` rank's own group, behind matrices of other sizes.
    """

    def __init__(self, ctx: Context, bucket_bytes: int = 32 << 20) -> None:
        trained = (entry for entry in ctx.ledger if entry.trainable)
        drifting = {entry: axes for entry in trained if (axes := entry.may_drift_along())}
        buckets = _buckets_of(ctx.mesh, drifting, bucket_bytes)
        self._buckets = [each for each in buckets if any(e.box.numel for e in each.entries)]

    def make_equal(self) -> None:
        for bucket in self._buckets:
            gradients = [gradient_of(entry.tensor) for entry in bucket.entries]
            flat = torch.cat([gradient.flatten() for gradient in gradients])
            bucket.group.broadcast(flat, 0, "gradient").wait()
            parts = flat.split([gradient.numel() for gradient in gradients])
            copy_all(gradients, list(map(Tensor.view_as, parts, gradients)))


class UnclaimedSums:
    """Carries out the sums that no plugin has claimed. Make it after all have wrapped the model."""

    def __init__(self, ctx: Context, overlaps: bool) -> None:
        """With `overlaps` they run beside backward, so no plugin sees a rank's own gradients."""
        self._overlaps = overlaps
        self._over_tokens = GradientSum(ctx, over=lambda axis: axis.splits in TOKENS)
        self._others = GradientSum(ctx, over=lambda axis: True)
        self._copies = GradientCopies(ctx)

    def prepare(self) -> None:
        self._others.prepare()
        self._over_tokens.prepare()

    @event(trylast=True)
    def gradients_final(self, entries: list[Entry]) -> None:
        if self._overlaps:
            self._over_tokens.add(entries)

    def finish(self) -> None:
        if not self._overlaps:
            self._over_tokens.add_all()
        self._over_tokens.wait()
        self._others.add_all()
        self._others.wait()
        self._copies.make_equal()


@contextmanager
def adding_to_gradients(entries: list[Entry]) -> Iterator[None]:
    """Plugins begin each step's sums from zero, so earlier gradients wait on the side."""
    earlier: dict[Entry, Tensor] = {}
    for entry in entries:
        if entry.tensor.grad is not None:
            earlier[entry] = entry.tensor.grad.clone()
            entry.tensor.grad = None
    try:
        yield
    except BaseException:  # the pass counts for nothing, so that the program can try another
        for entry in entries:
            entry.tensor.grad = None
        raise
    finally:
        for entry, gradient in earlier.items():
            own = entry.tensor.grad
            entry.tensor.grad = gradient if own is None else own.add_(gradient)


def _buckets_of(mesh: Mesh, axes_of: dict[Entry, list[Axis]], bucket_bytes: int) -> list[_Bucket]:
    members: dict[Group, list[Entry]] = {}
    for entry, axes in axes_of.items():
        own = members.setdefault(mesh.group(*axes), [])  # all ranks ask for the group
        if entry.held:
            own.append(entry)
    return [
        _Bucket(group, run)
        for group, entries in members.items()
        for run in _in_buckets(entries, bucket_bytes)
    ]


def _in_buckets(entries: list[Entry], bucket_bytes: int) -> Iterator[list[Entry]]:
    """A large block ends its bucket, so that its sum starts as soon as backward leaves it."""
    bucket: list[Entry] = []
    filled = 0
    for entry in entries:
        size = entry.box.numel * entry.parameter.element_size()
        if bucket:
            is_new_block = _block_of(entry) != _block_of(bucket[-1])
            if filled + size > bucket_bytes or (is_new_block and filled > bucket_bytes // 8):
                yield bucket
                bucket, filled = [], 0
        bucket.append(entry)
        filled += size
    if bucket:
        yield bucket


def _block_of(entry: Entry) -> str | None:
    """The number in its name, as in layers.3.mlp. It only decides where buckets end."""
    return next((word for word in entry.name.split(".") if word.isdigit()), None)


def squared_norm(gradients: Iterable[Tensor], device: torch.device) -> Tensor:
    # Row by row, and on in fp64: one fp32 sum over millions of elements loses digits.
    rows = [torch.linalg.vector_norm(g, dim=-1).flatten() for g in gradients if g.numel()]
    norms = [row.to(device, non_blocking=True) for row in rows]
    return torch.cat([torch.zeros(1, device=device), *norms]).double().square().sum()


def gradient_dtype(weight: Tensor) -> torch.dtype:
    """Newer releases of FSDP2 ask for fp32 gradients of the bf16 weights that they gather."""
    return weight.grad_dtype or weight.dtype


def gradient_of(weight: Tensor) -> Tensor:
    if weight.grad is None:
        weight.grad = weight.new_zeros(weight.shape, dtype=gradient_dtype(weight))
    return weight.grad
