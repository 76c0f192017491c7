"""transformers' own modules as parts of a model: on the meta device, and in the run's precision."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode

from lightron_core.api.family import Init, declare_existing
from lightron_plugins.families.torch_private import DispatchMode, is_saved, writes_in_place

aten = torch.ops.aten


def declared(build: Callable[[], Any], usual_init: Init | None = None) -> Any:
    """The model that `build` makes, ready for the ledger.

    `usual_init` is for parameters that transformers fills in a way which no box can repeat.
    """
    # Parameters go to the meta device, while buffers such as RoPE's keep their values.
    with register_module_parameter_registration_hook(_to_meta), _InitRecorder() as recorder:
        model = build()
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            init = recorder.inits.get(parameter.untyped_storage()) or usual_init
            dims = tuple("vocab" if module in ends and not n else "" for n in range(parameter.ndim))
            declare_existing(module, name, dims, init)
        for name, buffer in module.named_buffers(recurse=False):
            if is_saved(module, name):
                uniform = buffer.numel() and bool((buffer == buffer.flatten()[0]).all())
                init = Init(float(buffer.flatten()[0])) if uniform else None
                declare_existing(module, name, ("",) * buffer.ndim, init)
    return model


def layers_in(*modules: nn.Module) -> list[nn.Module]:
    """Those of the list that has the most weights."""
    lists = [each for top in modules for each in top.modules() if isinstance(each, nn.ModuleList)]
    return list(max(lists, key=lambda each: count_weights(*each), default=nn.ModuleList()))


def count_weights(*modules: nn.Module) -> int:
    return sum(parameter.numel() for module in modules for parameter in module.parameters())


def in_precision(dtype: torch.dtype, device: torch.device) -> AbstractContextManager[Any]:
    if dtype == torch.bfloat16:
        return torch.autocast(device.type, torch.bfloat16)
    return StayInFp64() if dtype == torch.float64 else nullcontext()


class _InitRecorder(DispatchMode):
    """Notes how transformers would have filled each meta tensor, so that any box can be made."""

    def __init__(self) -> None:
        super().__init__()
        self.inits: dict[torch.UntypedStorage, Init | None] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        target = args[0] if args else None
        if isinstance(target, Tensor) and target.is_meta and writes_in_place(op):
            storage = target.untyped_storage()
            if target.nbytes == storage.nbytes():  # not a part, such as the padding row
                self.inits[storage] = self._init(
                    op.overloadpacket, args[1:], self.inits.get(storage)
                )
        return op(*args, **(kwargs or {}))

    @staticmethod
    def _init(op: Any, given: Sequence[Any], before: Init | None) -> Init | None:
        if any(isinstance(value, Tensor) for value in given):
            return None
        first = given[0] if given else 0.0
        second = given[1] if len(given) > 1 else 1.0
        if op is aten.uniform_:
            return Init((first + second) / 2, (second - first) / 2, "uniform")
        if op is aten.mul_ and before:
            return Init(before.mean * first, before.scale * first, before.distribution)
        fills = {aten.normal_: Init(first, second), aten.fill_: Init(first), aten.zero_: Init()}
        return fills.get(op)


class StayInFp64(TorchFunctionMode):
    """transformers casts to fp32 where it wants more precision, which under fp64 is less."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def widen(value: Any) -> Any:
            return torch.float64 if value is torch.float32 else value

        if func in (Tensor.div, Tensor.__truediv__) and not args[0].is_floating_point():
            args = args[0].double(), *args[1:]
        func = Tensor.double if func is Tensor.float else func
        return func(*map(widen, args), **{k: widen(v) for k, v in (kwargs or {}).items()})


def _to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
    return (
        None if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)
    )
