"""The table of kernels. An operation has a plain form, which is the reference, and faster ones.

The core has only the plain forms. A faster one must first prove itself on the device, forward and
backward, on a small awkward input. If it fails or differs, the run says so and takes the next.
Blocks call operations as they call torch's functions, so a process has one table.
"""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from lightron_core.engine.component import Component
from lightron_core.engine.registry import Registry, fingerprint
from lightron_core.errors import first_line
from lightron_core.model.precision import at_least_fp32
from lightron_core.torch_private import has_values

_TOLERANCES = {torch.float32: 1e-4, torch.float64: 1e-10}


@dataclass(frozen=True)
class Kernel:
    """A faster form of an operation."""

    name: str
    load: Callable[[torch.device], Any]
    """Gives the implementation. It gives None, or raises ImportError, where there is none."""
    is_assumed: bool = False
    """It comes with torch, so counts on tensors without values take it to be there."""
    serves_cpu: bool = False
    """A CPU takes it too."""
    needs_compiler: bool = True
    """A CPU takes it only in a run that compiles its layers, and so has a C++ compiler."""
    dtypes: tuple[torch.dtype, ...] = (torch.bfloat16,)
    """Of the activations that it serves."""


class Choice(NamedTuple):
    name: str
    implementation: Any
    failures: list[str]


class Operation:
    """Something that a block computes, and that a kernel may compute faster."""

    def __init__(
        self,
        name: str,
        plain: Any,
        faster: Sequence[Kernel],
        exercise: Callable[..., Sequence[Tensor]],
        tolerance: float = 0.03,
        shapes_only: Any = None,
    ) -> None:
        """`exercise(implementation, random, *variant)` returns results and gradients.

        `random(*shape)` gives it inputs. A variant is what may rule a kernel out, such as the width
        of a head. `tolerance` is relative to the length of each result. `shapes_only` stands in for
        `plain` on host tensors without values.
        """
        self.name, self.plain, self.faster = name, plain, faster
        self._exercise, self._tolerance = exercise, tolerance
        self._shapes_only = shapes_only or plain

    def kernels(self, dtype: torch.dtype) -> list[Kernel]:
        """Those of the kernel sets and then its own, in the order in which they are tried."""
        offered = _TABLE.offers.get(self, ())
        return [kernel for kernel in (*offered, *self.faster) if dtype in kernel.dtypes]

    def on(self, x: Tensor, *variant: Hashable) -> Any:
        """The implementation for inputs like `x`."""
        if not has_values(x):
            return self._shapes_only if x.is_cpu else self._assumed(x)
        if not x.is_cpu:
            return self.choose(x.device, *variant, dtype=x.dtype).implementation
        choice = _TABLE.choices.get((self, x.device, x.dtype, variant))
        return choice.implementation if choice else self.plain

    def choose(
        self, device: torch.device, *variant: Hashable, dtype: torch.dtype = torch.bfloat16
    ) -> Choice:
        """The first kernel that passes its proof, or else the plain form."""
        if device.type == "cpu":  # there only `choose_for` decides what `on` gives
            return self.first_that_passes(self.kernels(dtype), device, dtype, variant)
        if (key := (self, device, dtype, variant)) not in _TABLE.choices:
            _TABLE.choices[key] = self.first_that_passes(self.kernels(dtype), *key[1:])
        return _TABLE.choices[key]

    def first_that_passes(
        self,
        kernels: Sequence[Kernel],
        device: torch.device,
        dtype: torch.dtype,
        variant: tuple[Hashable, ...],
    ) -> Choice:
        failures: list[str] = []
        for kernel in kernels:
            try:
                if (implementation := _loaded(kernel, device)) is not None:
                    self.prove(implementation, device, *variant, dtype=dtype)
                    return Choice(kernel.name, implementation, failures)
            except Exception as error:  # whatever a library raises, the next kernel may serve
                failures.append(f"{kernel.name} is not used for {self.name}: {first_line(error)}")
        return Choice("plain", self.plain, failures)

    def prove(
        self,
        implementation: Any,
        device: torch.device,
        *variant: Hashable,
        dtype: torch.dtype = torch.bfloat16,
    ) -> None:
        """Raises unless it agrees, in `dtype`, with the plain form in fp32 or better."""
        found = self._run(implementation, device, dtype, variant)
        expected = self._run(self.plain, device, at_least_fp32(dtype), variant)
        tolerance = min(self._tolerance, _TOLERANCES.get(dtype, math.inf))
        for number, (ours, exact) in enumerate(zip(found, expected, strict=True), 1):
            if ours.shape != exact.shape:
                raise ArithmeticError(f"its result {number} has the shape {list(ours.shape)}")
            error = float((ours.to(exact.dtype) - exact).norm() / exact.norm())
            if not error <= tolerance:
                raise ArithmeticError(f"its result {number} is off by {error:.0e} of its size")

    def _assumed(self, x: Tensor) -> Any:
        assumed = (kernel for kernel in self.kernels(x.dtype) if kernel.is_assumed)
        return next((kernel.load(x.device) for kernel in assumed), None) or self.plain

    def _run(
        self,
        implementation: Any,
        device: torch.device,
        dtype: torch.dtype,
        variant: tuple[Hashable, ...],
    ) -> list[Tensor]:
        generator = torch.Generator().manual_seed(0)

        def random(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator).bfloat16().to(device, dtype)

        with torch.enable_grad():
            return [each.detach() for each in self._exercise(implementation, random, *variant)]


def _loaded(kernel: Kernel, device: torch.device) -> Any:
    try:
        return kernel.load(device)
    except ImportError:
        return None


class KernelSet(Component):
    """The base of every plugin that offers kernels."""

    priority: ClassVar[int] = 0
    """Of the installed sets, those with a higher one are tried first. The bundled have -1."""

    def offers(self) -> Iterable[tuple[Operation, Kernel]]:
        """Its kernels, each with its operation, the best first."""
        raise NotImplementedError


KERNELS = Registry("lightron.kernels", KernelSet, "kernel")


class _Table:
    def __init__(self) -> None:
        self.choices: dict[tuple[Any, ...], Choice] = {}
        self._sets: list[KernelSet] | None = None

    def use(self, sets: list[KernelSet]) -> None:
        if self._sets is None or [*map(fingerprint, sets)] != [*map(fingerprint, self._sets)]:
            self._sets, self.choices = sets, {}
            vars(self).pop("offers", None)

    @cached_property
    def offers(self) -> dict[Operation, list[Kernel]]:
        offers: dict[Operation, list[Kernel]] = {}
        for each in installed_sets() if self._sets is None else self._sets:
            for operation, kernel in each.offers():
                offers.setdefault(operation, []).append(kernel)
        return offers


_TABLE = _Table()


def installed_sets(warn: Callable[[str], None] = lambda _: None) -> list[KernelSet]:
    return sorted(KERNELS.working(warn), key=lambda each: -each.priority)


def use_sets(sets: list[KernelSet]) -> None:
    _TABLE.use(sets)


def choose_for(
    owners: Iterable[Any], device: torch.device, dtype: torch.dtype, has_compiler: bool
) -> dict[str, Choice]:
    """Each of `owners` may list what it needs in `operations`, as (operation, *variant)."""
    needs = {need: None for each in owners for need in getattr(each, "operations", ())}
    choices = {}
    for operation, *rest in needs:
        variant, kernels = tuple(rest), operation.kernels(dtype)
        if device.type == "cpu":
            kernels = [
                k for k in kernels if k.serves_cpu and (has_compiler or not k.needs_compiler)
            ]
        choice = operation.first_that_passes(kernels, device, dtype, variant)
        _TABLE.choices[operation, device, dtype, variant] = choice
        is_news = device.type != "cpu" or choice.name != "plain" or choice.failures
        if kernels and is_news:
            choices[" ".join(map(str, [operation.name, *variant]))] = choice
    return choices
