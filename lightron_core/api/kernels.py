"""For the author of kernels. docs/components.md explains it."""

from lightron_core.engine.gradients import gradient_of
from lightron_core.engine.opaque import COMPILER, carrying, give_carrier, opaque
from lightron_core.engine.rounding import rounded
from lightron_core.model import operations
from lightron_core.model.fusing import compiled, fused
from lightron_core.model.gpu import generation, has_bf16
from lightron_core.model.kernels import Kernel, KernelSet, Operation
from lightron_core.model.linear import add_weight_gradient, bypasses_autograd
from lightron_core.model.rotary import turn_as_formula
from lightron_core.torch_private import count_forward_hooks, may_vary

__all__ = [
    "COMPILER",
    "Kernel",
    "KernelSet",
    "Operation",
    "add_weight_gradient",
    "bypasses_autograd",
    "carrying",
    "compiled",
    "count_forward_hooks",
    "fused",
    "generation",
    "give_carrier",
    "gradient_of",
    "has_bf16",
    "may_vary",
    "opaque",
    "operations",
    "rounded",
    "turn_as_formula",
]
