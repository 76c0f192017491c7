"""Gradient compression with error feedback: sums of gradients travel in bf16.

What rounding takes from a rank's gradient is kept and added to its next one, so that nothing is
lost for good. Those remainders are the plugin's state, and checkpoints save them.
"""

from collections.abc import Generator
from dataclasses import replace

import torch

from lightron_core.api.parallel import Context, Handle, Plugin, Request, hookimpl


class Compress(Plugin):
    """Send gradients in bf16, and feed the rounding error back."""

    api_version = 1
    inexact = True

    @hookimpl(wrapper=True)
    def schedule_step(self) -> Generator[None, bool, bool]:
        self.count = 0  # a step's sums always come in the same order, which names them
        return (yield)

    @hookimpl(tryfirst=True)  # before any transport, wherever it stands in the stack
    def communicate(self, ctx: Context, request: Request) -> Handle | None:
        if request.purpose != "gradient":
            return None
        self.count += 1
        state, key = ctx.ledger.rank_state, f"{self.name}/{self.count}"
        wanted = request.input
        if key in state and state[key].shape == wanted.shape:
            wanted = wanted + state[key]
        small = wanted.to(torch.bfloat16)
        state[key] = wanted - small

        in_place = request.output is request.input
        result = small if in_place else small.new_empty(len(request.output))
        handle = ctx.pass_on(self, replace(request, input=small, output=result))

        def finish() -> None:
            handle.wait()
            request.output.copy_(result)

        return Handle(finish)
