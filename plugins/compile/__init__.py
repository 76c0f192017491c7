"""torch.compile: one graph for each kind of layer.

The graph has the projections, and the norms, RoPE, activations and routers that the compiler fuses.
Attention, experts, communication and the weights' gradients stand in it as operators that run as
they do without it. So those gradients are still added in place or postponed, and other documents
need no new graph.
"""

from types import MappingProxyType
from typing import Any, Literal

import torch

from lightron_core import Context, Decoder, Layer, Options, Plugin, compile_layer, fused, hookimpl

_ENOUGH = 2e17  # FLOPs: 7 minutes of an H100, of which compiling should save the minute it takes
_KNOWN = "torch", "lightron_core", "lightron_plugins"


class CompileOptions(Options):
    backend: Literal["inductor", "aot_eager"] = "inductor"
    """`aot_eager` traces alike but makes no kernels: it needs no C++ compiler and gains nothing."""


class Compile(Plugin):
    """Compile each layer with torch.compile."""

    options_model = CompileOptions
    needs_seams = True
    reads_declarations = True
    test_options = MappingProxyType({"backend": "aot_eager"})

    def pays_off(self, ctx: Context, model: Any, flops: float) -> bool:
        is_worth_it = ctx.device.type == "cuda" and ctx.dtype == torch.bfloat16 and flops > _ENOUGH
        if not (is_worth_it and isinstance(model, Decoder)):
            return False
        # Other people's code may do what a graph cannot, such as taking a loss from the experts.
        parts = *ctx.stack.plugins, model.objective, *model.modules()
        is_known = all(type(each).__module__.partition(".")[0] in _KNOWN for each in parts)
        return is_known and _compiler_works(ctx)

    @hookimpl
    def wrap_model(self, ctx: Context, model: Decoder) -> None:
        ctx.work_factor *= 5762 / 6667  # torchtitan's tokens a second for an 8B, without and with
        for layer in model.modules_of(Layer):
            compile_layer(layer, self.options.backend)


def _compiler_works(ctx: Context) -> bool:
    try:
        fused(torch.neg)(torch.zeros(8, device=ctx.device))
    except Exception as error:  # Triton or its C compiler may be missing, or out of disk
        ctx.warnings.append(f"layers are not compiled: {error!s:.200}")
        return False
    return True
