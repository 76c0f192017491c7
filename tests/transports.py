"""Transports that keep a GPU's rules on gloo."""

import torch

from lightron_core import Handle, Plugin, hookimpl


def check_devices(ctx, request):
    """A tensor's device picks gloo or NCCL, so ranks that differ in it wait for ever.

    Each rank can check this alone: a step's large tensors are where its weights or activations are.
    """
    transfers = [tensor for _, tensor in (*request.sends, *request.receives)]
    tensors = transfers if request.operation == "exchange" else [request.input, request.output]
    found = {tensor.device.type for tensor in tensors}
    assert len(found) <= 1, f"{request.describe()} mixes {found}"
    if request.purpose in ("activation", "gradient", "parameter") and not ctx.offloads_state:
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
        from concurrent.futures import ThreadPoolExecutor
        from dataclasses import replace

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
