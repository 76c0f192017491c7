"""Finds the parameters that a forward pass has used. As in torch, an update leaves the others."""

from collections.abc import Iterable, Sequence

from torch import Tensor


def are_reached(
    parameters: Sequence[Tensor | None], results: Iterable[Tensor | None]
) -> list[bool]:
    """For each of `parameters`, whether one of `results` depends on it."""
    waiting = [each.grad_fn for each in results if each is not None and each.grad_fn]
    seen = set(waiting)
    while waiting:
        earlier = {node for node, _ in waiting.pop().next_functions if node} - seen
        seen |= earlier
        waiting += earlier
    leaves = {getattr(node, "variable", None) for node in seen} - {None}
    return [parameter in leaves for parameter in parameters]
