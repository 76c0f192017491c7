"""Sums of gradients travel in bf16, at half the bytes of fp32.

Each rank's gradient is rounded before it is added, and the sum is rounded too. So the result
depends on the layout, and the plugin is inexact. Gradients still accumulate in fp32 on each rank.
"""

from dataclasses import replace

from lightron_core.api.parallel import Context, Handle, Plugin, Request, hookimpl


class Bf16Gradients(Plugin):
    """Sum gradients in bf16 on the wire. It is inexact."""

    inexact = True
    handles_shared_prompts = True

    @hookimpl(tryfirst=True)  # before any transport, wherever that stands
    def communicate(self, ctx: Context, request: Request) -> Handle | None:
        is_sum = request.operation in ("all_reduce", "reduce_scatter")
        if not is_sum or request.purpose != "gradient" or request.input.element_size() <= 2:
            return None
        rounded = request.input.bfloat16()
        total = (
            rounded if request.output is request.input else rounded.new_empty(len(request.output))
        )
        handle = ctx.pass_on(self, replace(request, input=rounded, output=total))

        def finish() -> None:
            handle.wait()
            request.output.copy_(total)

        return Handle(finish)
