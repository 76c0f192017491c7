"""Notes which modules each plugin's `wrap_model` has changed, for the audit."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

_SEAMS = "forward", "compute", "kernel", "exchange"


def _state(module: nn.Module) -> tuple[object, ...]:
    hooks = len(module._forward_pre_hooks), len(module._forward_hooks)
    return *map(vars(module).get, _SEAMS), hooks


@contextmanager
def noting_changes(
    model: nn.Module, changed_by: dict[str, set[nn.Module]], plugin: str
) -> Iterator[None]:
    before = {module: _state(module) for module in model.modules()}
    yield
    changed_by[plugin] = {each for each in model.modules() if before.get(each) != _state(each)}
