"""Functions under torch.compile, which say so if they ever run without it."""

import warnings
from collections.abc import Callable, Hashable
from functools import cache
from types import CodeType
from typing import Any

import torch
from torch import Tensor

from lightron_core.torch_private import allowing_graphs, is_compiler_off, may_vary

_MOST_GRAPHS = 64  # of one function: training or not, one row or several, and so on
_MOST_WIDTHS = 64  # past this, a function's further widths share code that takes any
_LARGE = 2**20  # elements. Code that was tuned on fewer would leave most of a GPU idle


def compiled(
    function: Callable[..., Any], name: str, variant: Hashable = None, **settings: Any
) -> Callable[..., Any]:
    """`torch.compile(function, **settings)`. Those of one `name` and `variant` share graphs.

    Past its limit of graphs, Dynamo runs a function as plain Python. That is slow, and plain
    FlexAttention holds all scores at once, so the user is told.
    """
    message = (
        f"{name} runs without torch.compile, which is slower and takes more memory. Either it "
        f"has reached {_MOST_GRAPHS} graphs or it cannot be traced: TORCH_LOGS=recompiles says why"
    )

    def checked(*arguments: Any, **named: Any) -> Any:
        if not torch.compiler.is_compiling() and not is_compiler_off():
            warnings.warn(message, RuntimeWarning, stacklevel=1)
        return function(*arguments, **named)

    checked.__code__ = _own_code(checked.__code__, name, variant)
    traced = torch.compile(checked, **settings)

    def run(*arguments: Any, **named: Any) -> Any:
        with allowing_graphs(_MOST_GRAPHS):
            return traced(*arguments, **named)

    return run


@cache
def _own_code(code: CodeType, name: str, variant: Hashable) -> CodeType:
    """Dynamo keeps graphs with a code object, and the sizes that it has seen with its name."""
    return code.replace(co_name=f"{name} #{_own_code.cache_info().currsize}")


def _token_axes(x: Tensor) -> list[int]:
    """Rows and length, or else the axis that is outermost in memory."""
    if x.ndim == 2:
        return [0 if x.stride(0) >= x.stride(1) else 1]
    return [0, 1][: x.ndim]


def _widths(x: Tensor) -> tuple[int | None, ...]:
    tokens = _token_axes(x)
    return tuple(None if axis in tokens else size for axis, size in enumerate(x.shape))


def fused(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` as Inductor compiles it. It times nothing, so all ranks get the same bits.

    Each set of widths gets code of its own, since only a known width allows vector loads. The
    number of tokens may change: the first two of three or more axes, or else the outermost.
    """
    name = getattr(function, "__qualname__", repr(function))
    variants: dict[Hashable, Callable[..., Any]] = {}

    def variant_for(tensors: list[Tensor]) -> Callable[..., Any]:
        key: Hashable = *map(_widths, tensors), any(x.numel() >= _LARGE for x in tensors)
        if key not in variants and len(variants) >= _MOST_WIDTHS:
            key = None
        if key not in variants:
            dynamic = True if key is None else None
            options = {"deterministic": True}
            variants[key] = compiled(function, name, key, dynamic=dynamic, options=options)
        return variants[key]

    def run(*arguments: Any) -> Any:
        # Detached and without gradients, so that neither makes another graph.
        detached = [x.detach() if isinstance(x, Tensor) else x for x in arguments]
        tensors = [x for x in detached if isinstance(x, Tensor)]
        for x in tensors:
            may_vary(x, _token_axes(x))
        with torch.no_grad():
            return variant_for(tensors)(*detached)

    return run
