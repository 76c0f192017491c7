"""Transports that keep a GPU's rules on gloo."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import torch
import torch.distributed as dist

from lightron_core import Handle, Plugin, hookimpl
from lightron_core.testing import assert_equal_to_one_process
from lightron_plugins.commands.verify import judge
from lightron_plugins.commands.verify.trajectory import compare

TWO_RANKS = [
    *("tp 2", "cp-ulysses 2", "cp-ring 2", "ep 2, fsdp2 2", "pp 2", "ddp 2"),
    "pp: {size: 2, schedule: interleaved}",
]


def check_devices(ctx, request):
    """A tensor's device picks gloo or NCCL, so ranks that differ in it wait for ever.

    Each rank can check this alone: a step's large tensors are where its weights or activations are.
    """
    transfers = [tensor for _, tensor in (*request.sends, *request.receives)]
    tensors = transfers if request.operation == "exchange" else [request.input, request.output]
    found = {tensor.device.type for tensor in tensors}
    assert len(found) <= 1, f"{request.describe()} mixes {found}"
    if (
        request.purpose in ("activation", "gradient", "parameter")
        and ctx.state_device == ctx.device
    ):
        assert found <= {ctx.device.type}, f"{request.describe()} is on {found}, not {ctx.device}"


class NcclRules(Plugin):
    """A transport as strict as NCCL, on gloo.

    A group's requests run one after another, in a thread that stands for its stream. Inputs are
    read only then, and a send ends only when it is received. Results are poison until `wait`.
    """

    @hookimpl
    def wrap_model(self):
        self.streams = {}

    @hookimpl
    def communicate(self, ctx, request):
        check_devices(ctx, request)
        inputs = [request.input, *(tensor for _, tensor in request.sends)]
        outputs = [request.output, *(tensor for _, tensor in request.receives)]
        in_place = (
            request.output.numel()
            and request.input.untyped_storage().data_ptr()
            == request.output.untyped_storage().data_ptr()
        )
        originals = [tensor.clone() for tensor in inputs]
        results = [tensor.clone() for tensor in outputs]
        for tensor in outputs:
            tensor.fill_(float("nan") if tensor.is_floating_point() else 111)
        same = request.input is request.output
        hidden = replace(
            request,
            input=results[0] if same else originals[0],
            output=results[0],
            sends=[(peer, t) for (peer, _), t in zip(request.sends, originals[1:], strict=True)],
            receives=[
                (peer, t) for (peer, _), t in zip(request.receives, results[1:], strict=True)
            ],
        )
        stream = self.streams.setdefault(request.group, ThreadPoolExecutor(1))
        running = stream.submit(lambda: ctx.pass_on(self, hidden).wait())

        def finish():
            running.result()
            for tensor, original in zip(inputs, originals, strict=True):
                assert in_place or torch.equal(tensor, original), "an input changed in flight"
            for tensor, result in zip(outputs, results, strict=True):
                tensor.copy_(result)

        return Handle(finish)


class SynchronisingDevice(NcclRules):
    """Before each pass it waits for all that it has begun, as a GPU does when it frees memory."""

    @hookimpl(wrapper=True)
    def schedule_step(self, step):
        def synchronised(run):
            def action(*arguments):
                for stream in self.streams.values():
                    stream.submit(lambda: None).result()
                return run(*arguments)

            return action

        step.forward, step.backward = synchronised(step.forward), synchronised(step.backward)
        return (yield)


class ThroughHost(Plugin):
    """Copies what travels to the host and back, so that ranks on one GPU can talk over gloo."""

    @hookimpl
    def communicate(self, ctx, request):
        check_devices(ctx, request)
        source = request.input.to("cpu", copy=True)
        target = source if request.output is request.input else request.output.to("cpu", copy=True)
        sends, receives = (
            [(peer, tensor.to("cpu", copy=True)) for peer, tensor in transfers]
            for transfers in (request.sends, request.receives)
        )
        copied = replace(request, input=source, output=target, sends=sends, receives=receives)
        handle = ctx.pass_on(self, copied)

        def finish():
            handle.wait()
            request.output.copy_(target)
            for (_, tensor), (_, arrived) in zip(request.receives, receives, strict=True):
                tensor.copy_(arrived)

        return Handle(finish)


def compare_on_one_device(world, *arguments):
    """`verify`'s comparison, for ranks that all take the first GPU. NCCL would refuse that."""
    store = dist.PrefixStore("torch", world.store)
    dist.init_process_group("gloo", store=store, rank=world.rank, world_size=world.size)
    return compare(replace(world, local_rank=0, local_size=1), *arguments)


def assert_equal_on_one_device(config, monkeypatch):
    monkeypatch.setattr(judge, "compare", compare_on_one_device)
    assert_equal_to_one_process(
        config.changed(plugins=[f"{__file__}:ThroughHost", *config.plugins])
    )
