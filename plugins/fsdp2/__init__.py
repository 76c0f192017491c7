"""Fully sharded data parallelism, on torch's `fully_shard`.

Ranks take other rows, and each keeps 1/size of every weight, gradient and optimizer state. A layer
is all-gathered just before it runs, and its gradients are reduce-scattered just after.

A parameter is sharded over those of this axis, and of the axes that split the sequence, over which
its gradient is still partial. So experts, which `ep` has already dealt out, get a smaller group.
"""

import math
from collections.abc import Generator
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple, cast

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
)
from torch.distributed.tensor import Shard

from lightron_core.api import event
from lightron_core.api.family import Decoder, Model, at_least_fp32
from lightron_core.api.parallel import (
    Axis,
    AxisOptions,
    Backward,
    Context,
    Entry,
    Group,
    Layout,
    Plugin,
    Role,
    Trait,
    hookimpl,
    seams,
)
from lightron_core.api.sampling import free_memory
from lightron_plugins.fsdp2.adapters import AllGather, ReduceScatter, Reductions
from lightron_plugins.fsdp2.torch_private import drop_gradients, reduce_after_this_pass

# An embedding or head up to this size stays whole through a step, and is reduced once.
_SMALL_END_ELEMENTS = 64 << 20
_CPU_REDUCTIONS_IN_FLIGHT = 3


class _Unit(NamedTuple):
    """A module whose weights are gathered, and whose gradients are reduced, together."""

    layer: int | None
    """The layer that it belongs to, if any."""
    stays_after_forward: bool
    stays_after_backward: bool
    is_reduced_once: bool
    """In a step's last backward pass, and not in each."""


class Fsdp2Options(AxisOptions):
    reshard_after_forward: bool = True
    """Free a layer's whole weights after its forward pass, and gather them again for backward."""
    reshard_after_backward: bool = True
    """With `false`, weights and gradients stay whole through a step and are reduced once."""
    cpu_offload: bool = False
    """Keep the shards and the optimizer in host memory."""
    whole_for_sampling: bool | None = None
    """Gather weights once for a call of sampling, not for each token. By default, if they fit."""


class FullySharded(Plugin):
    """Split the rows, and shard weights, gradients and optimizer state."""

    options_model = Fsdp2Options
    options: Fsdp2Options
    allows_deferred_loss = True
    does = (Trait.SHARDS_STATE,)
    follows = (Trait.CHANGES_MODEL, Trait.CUTS_WEIGHTS, Trait.CUTS_LAYERS)
    excludes = (Trait.SHARDS_STATE,)
    reads_declarations = True
    handles_shared_prompts = True

    @hookimpl
    def build_mesh(self, layout: Layout) -> None:
        layout.add_axis(self, "rows", self.options.size)

    @hookimpl
    def wrap_model(self, ctx: Context, model: Model) -> None:
        self._ctx, self._root = ctx, model
        self._is_broken = self._stays_whole = False
        self._meshes: dict[Group, DeviceMesh] = {}
        if self.options.cpu_offload or ctx.stack.offloads_optimizer:
            seams.offloads_state.replace(ctx, True, by=self)
        parameters = [entry for entry in ctx.ledger if isinstance(entry.parameter, nn.Parameter)]
        self._groups = {entry: self._record_shard(entry) for entry in parameters}
        self._entries = [entry for entry in parameters if entry.held]

        self._units: dict[Any, _Unit] = {}
        self._unsharded = set(self._entries)
        # A CPU has no streams, so there this plugin itself keeps collectives in flight.
        on_cpu = ctx.device.type == "cpu"
        self._reductions = Reductions(most=_CPU_REDUCTIONS_IN_FLIGHT if on_cpu else 0)

        encoded = [entry for entry in self._entries if entry.codec]
        _cast(encoded, ctx.dtype)  # torch 2.11 shards only floats, which may change type later
        for number, block in model.blocks().items():
            self._shard(block, number)
        if isinstance(model, Decoder) and not model.spec.tied:
            embedding: Any = model.model.embed_tokens
            for module in (embedding, model.lm_head):
                self._shard(module, None)
            if embedding in self._units:
                embedding.set_unshard_in_backward(False)  # its gradient does not depend on it
        self._shard(model, None)
        _cast(encoded, torch.uint8)
        if on_cpu:
            self._overlap_without_streams(model)

    def _describe_unit(self, module: nn.Module, layer: int | None, entries: list[Entry]) -> _Unit:
        """A unit stays gathered where the next pass would gather it again at once."""
        model, chunks = self._root, self._ctx.chunks
        is_end = module is model or (isinstance(model, Decoder) and module is model.lm_head)
        # In a pipeline, other passes come between a layer's forward and its backward.
        is_whole = len(chunks) == 1 and chunks[0].first and chunks[0].last
        layers = list(model.blocks().values()) if is_whole and isinstance(model, Decoder) else []
        size = sum(entry.parameter.numel() for entry in entries)
        is_small_end = layer is None and size <= _SMALL_END_ELEMENTS
        return _Unit(
            layer,
            stays_after_forward=is_end or is_small_end or module in layers[-1:],
            stays_after_backward=is_end or module in layers[:1],
            is_reduced_once=is_small_end or not self.options.reshard_after_backward,
        )

    def _overlap_without_streams(self, model: Model) -> None:
        if isinstance(model, Decoder):
            self._fetch_ahead(model)
        if blocks := list(model.blocks().values()):
            # The last micro-batch's buffers are freed before this one's activations peak.
            blocks[-1].register_forward_pre_hook(lambda *_: self._reductions.finish())

    def _fetch_ahead(self, model: Decoder) -> None:
        """Start each unit's gather while the one before it runs."""
        for chunk in self._ctx.chunks:
            modules: list[Any] = [model.model.embed_tokens] if chunk.first else []
            modules += [model.blocks()[number] for number in chunk.layers]
            modules += [model.lm_head] if chunk.last else []
            units: list[Any] = [
                each for module in modules for each in module.modules() if each in self._units
            ]
            for unit, following in pairwise(units):
                unit.set_modules_to_forward_prefetch([following])

    def _axes(self, entry: Entry) -> list[Axis]:
        unsummed = entry.axes(Role.PARTIAL)
        return [axis for axis in unsummed if axis.name == self.name or axis.splits == "sequence"]

    def _record_shard(self, entry: Entry) -> Group:
        axes = self._axes(entry)
        group = self._ctx.mesh.group(*axes)
        dim = _shard_dim(entry.box.sizes, group.size)
        chunk = math.ceil(entry.box.sizes[dim] / group.size)  # as torch.chunk
        keep = range(group.index * chunk, (group.index + 1) * chunk)
        entry.shard(dim, keep, axes, view=_local_shard)
        return group

    def _shard(self, module: nn.Module, layer: int | None) -> None:
        """Make `module` a unit. A part of it that needs another group becomes a unit first."""
        entries = [entry for entry in self._ctx.ledger.within(module) if entry in self._unsharded]
        if not entries and module is not self._root:
            return
        group = self._groups[entries[0] if entries else self._entries[0]]
        for entry in entries:
            if self._groups[entry] is not group and entry in self._unsharded:
                if entry.owner is module:
                    raise self.error(f"{entry.name} and its siblings need different groups.")
                self._shard(entry.owner, layer)
        self._unsharded -= set(entries)
        own = [entry for entry in entries if self._groups[entry] is group]
        self._units[module] = self._describe_unit(module, layer, own)
        self._apply_fully_shard(module, group, own)

    def _apply_fully_shard(self, module: Any, group: Group, entries: list[Entry]) -> None:
        ctx = self._ctx
        on_gpu = self._ctx.device.type == "cuda"
        if group not in self._meshes:
            self._meshes[group] = DeviceMesh.from_group(group.process_group, ctx.device.type)
        # A weight that blocks share is left for the root.
        others: set[Any] = {entry.parameter for entry in self._unsharded}
        master_dtype = at_least_fp32(ctx.dtype)
        offload = CPUOffloadPolicy(on_gpu) if ctx.offloads_state else OffloadPolicy()
        stays = self._units[module].stays_after_forward
        fully_shard(
            module,
            mesh=self._meshes[group],
            reshard_after_forward=self.options.reshard_after_forward and not stays,
            shard_placement_fn=lambda parameter: Shard(_shard_dim(parameter.shape, group.size)),
            mp_policy=MixedPrecisionPolicy(ctx.dtype, master_dtype, cast_forward_inputs=False),
            offload_policy=offload,
            ignored_params=others & set(module.parameters()),
        )
        module.set_gradient_divide_factor(1)  # sums, never means
        module.set_force_sum_reduction_for_comms(True)
        module.set_custom_all_gather(AllGather(group))
        take = partial(self._take_gradients, entries)
        module.set_custom_reduce_scatter(ReduceScatter(group, self._reductions, take))

    @hookimpl(wrapper=True)
    def schedule_step(self) -> Generator[None, bool, bool]:
        if self._is_broken:
            raise self.error("cannot go on after a pass has raised. That needs torch 2.13.")
        self._sharded = {entry: entry.parameter for entry in self._entries}  # none is gathered yet
        self._taken: set[Entry] = set()
        try:
            return (yield)
        except BaseException:
            self._forget_step()
            raise
        finally:
            if not self._stays_whole:
                self._reshard()

    def _reshard(self) -> None:
        for module in self._units:
            module.reshard()  # or the next step would compute with the weights of this one

    @event
    def before_sampling(self, ctx: Context, reserved_bytes: int) -> None:
        if (stays_whole := self.options.whole_for_sampling) is None:
            whole = sum(entry.parameter.numel() for entry in self._entries) * ctx.dtype.itemsize
            lacking = torch.tensor(int(whole + reserved_bytes > 0.8 * free_memory(ctx.device)))
            ctx.mesh.group(*ctx.mesh.axes.values()).all_reduce(lacking, "statistics").wait()
            stays_whole = not lacking
        self._keep_whole(stays_whole)

    @event
    def after_sampling(self) -> None:
        self._keep_whole(False)
        self._reshard()

    def _keep_whole(self, stays_whole: bool) -> None:
        self._stays_whole = stays_whole
        for module, unit in self._units.items():
            frees = self.options.reshard_after_forward and not unit.stays_after_forward
            module.set_reshard_after_forward(frees and not stays_whole, recurse=False)

    def _forget_step(self) -> None:
        """A pass has raised. What it left behind would become part of the next step's gradients."""
        self._reductions.abandon()
        if not hasattr(self._root, "reset_iter_state"):
            self._is_broken = True
            return
        cast(Any, self._root).reset_iter_state()
        for module in self._units:
            drop_gradients(module)

    @event(tryfirst=True)  # before anyone reads them
    def gradients_final(self, entries: list[Entry]) -> None:
        if any(entry.view for entry in entries):
            self._reductions.finish()
            self._take_gradients(entries)

    def _take_gradients(self, entries: list[Entry]) -> None:
        """Move what FSDP2 has reduced to the tensors that the optimizer updates."""
        for entry in entries:
            sharded = self._sharded.get(entry)
            if sharded is None or sharded.grad is None:
                continue
            gradient, sharded.grad = _local_shard(sharded.grad), None
            if entry in self._taken and entry.tensor.grad is not None:
                entry.tensor.grad += gradient
            else:
                entry.tensor.grad = gradient
            self._taken.add(entry)

    @event
    def before_backward(self, backward: Backward) -> None:
        """Tell each unit whether this backward pass reduces its gradients, and frees it."""
        for module, unit in self._units.items():
            is_in_pass = unit.layer is None or unit.layer in backward.chunk.layers
            is_due = is_in_pass and (backward.last or not unit.is_reduced_once)
            module.set_requires_gradient_sync(is_due and backward.part != "inputs", recurse=False)
            frees = backward.last if unit.stays_after_backward else is_due
            module.set_reshard_after_backward(frees, recurse=False)

    @event(tryfirst=True)
    def after_backward(self, backward: Backward) -> None:
        """FSDP2 reduces at the end of a pass of autograd. None ran, so an empty one stands in."""
        if backward.part != "weights":
            return
        # The first pass only brings all gradients to the dtype of the sum.
        for part in ("inputs", "weights"):
            self.before_backward(replace(backward, part=part))
            empty = torch.zeros((), requires_grad=True)
            empty.register_hook(lambda _: reduce_after_this_pass(self._root))
            empty.backward()


def _cast(frozen: list[Entry], dtype: torch.dtype) -> None:
    for entry in frozen:
        entry.assign(nn.Parameter(entry.parameter.to(dtype), requires_grad=False))


def _shard_dim(shape: tuple[int, ...], ranks: int) -> int:
    """The first, but a few stacked experts are better cut along their second."""
    is_few_experts = len(shape) == 3 and shape[0] % ranks != 0 and shape[1] % ranks == 0
    return 1 if is_few_experts else 0


def _local_shard(parameter: Any) -> Any:
    with torch.no_grad():
        return parameter.to_local().detach()
