"""torch.compile: one graph for each kind of layer.

The graph has the projections, and the norms, RoPE, activations and routers that the compiler fuses.
Attention, experts, communication and the weights' gradients stand in it as operators that run as
they do without it. So those gradients are still added in place or postponed, and other documents
need no new graph.

layers.py compiles a layer, and operators.py has those operators.
"""

from types import MappingProxyType
from typing import Any, Literal

import torch

from lightron_core.api import Options
from lightron_core.api.family import Decoder, Layer
from lightron_core.api.kernels import fused
from lightron_core.api.parallel import Context, Plugin, Summary, Trait, hookimpl
from lightron_plugins.compile.layers import compile_at_first_call

_ENOUGH = 2e17  # FLOPs: 7 minutes of an H100, of which compiling should save the minute it takes
_KNOWN = "torch", "lightron_core", "lightron_plugins", "transformers"  # whose tower stays eager


class CompileOptions(Options):
    backend: Literal["inductor", "aot_eager"] = "inductor"
    """`aot_eager` traces alike but makes no kernels: it needs no C++ compiler and gains nothing."""


class Compile(Plugin):
    """Compile each layer with torch.compile."""

    options_model = CompileOptions
    needs_seams = True
    reads_declarations = True
    test_options = MappingProxyType({"backend": "aot_eager"})
    handles_shared_prompts = True

    def __init__(self, name: str, place: str, options: Any) -> None:
        super().__init__(name, place, options)
        self._warnings: list[str] = []
        if options.backend == "inductor":
            vars(self)["does"] = (Trait.COMPILES,)

    @classmethod
    def compile_layer(cls, layer: Layer, backend: str) -> None:
        """For another plugin that compiles layers."""
        compile_at_first_call(cls("compile", "compile", CompileOptions()), layer, backend)

    def pays_off(self, ctx: Context, model: Any, flops: float) -> bool:
        is_worth_it = ctx.device.type == "cuda" and ctx.dtype == torch.bfloat16 and flops > _ENOUGH
        if not (is_worth_it and isinstance(model, Decoder)):
            return False
        # Other people's code may do what a graph cannot, such as taking a loss from the experts.
        parts = *ctx.stack.plugins, model.objective, *model.modules()
        is_known = all(type(each).__module__.partition(".")[0] in _KNOWN for each in parts)
        return is_known and self._compiler_works(ctx.device)

    @hookimpl
    def wrap_model(self, model: Decoder) -> None:
        for layer in model.modules_of(Layer):
            compile_at_first_call(self, layer, self.options.backend)

    def summarise_set_up(self) -> Summary:
        speed_up = 6667 / 5762  # torchtitan's tokens a second for an 8B, with it and without
        return Summary(warnings=self._warnings, work_factor=1 / speed_up)

    def _compiler_works(self, device: torch.device) -> bool:
        try:
            fused(torch.neg)(torch.zeros(8, device=device))
        except Exception as error:  # Triton or its C compiler may be missing, or out of disk
            self._warnings.append(f"layers are not compiled: {error!s:.200}")
        return not self._warnings
