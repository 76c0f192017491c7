"""The table of kernels. An operation has a plain form, which is the reference, and faster ones.

The faster ones serve bf16, most of them on an accelerator. Each must first prove itself there,
forward and backward, on a small awkward input. If it fails or differs, the run says so and takes
the next.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

from lightron_core.errors import first_line


@dataclass(frozen=True)
class Kernel:
    name: str
    load: Callable[[torch.device], Any]
    """Gives the implementation. It gives None, or raises ImportError, where there is none."""
    is_assumed: bool = False
    """It comes with torch, so counts on fake tensors take it to be there."""
    serves_cpu: bool = False
    """A CPU takes it too, in a run that compiles its layers and so has a C++ compiler."""


class Choice(NamedTuple):
    name: str
    implementation: Any
    failures: list[str]


class Operation:
    def __init__(
        self,
        name: str,
        plain: Any,
        faster: Sequence[Kernel],
        exercise: Callable[..., Sequence[Tensor]],
        tolerance: float = 0.03,
    ) -> None:
        """`exercise(implementation, draw, *variant)` returns results and gradients.

        `draw(*shape)` gives it random inputs. A variant is what may rule a kernel out, such as the
        width of a head. `tolerance` is relative to the length of each result.
        """
        self.name, self.plain, self.faster = name, plain, faster
        self._exercise, self._tolerance = exercise, tolerance
        self._choices: dict[Hashable, Choice] = {}
        self._on_cpu: dict[Hashable, Any] = {}

    def on(self, x: Tensor, *variant: Hashable) -> Any:
        """The implementation for inputs like `x`."""
        if x.dtype != torch.bfloat16:
            return self.plain
        if x.is_cpu:
            return self.plain if is_fake(x) else self._on_cpu.get(variant, self.plain)
        if x.is_meta or is_fake(x):
            return next((k.load(x.device) for k in self.faster if k.is_assumed), None) or self.plain
        return self.choose(x.device, *variant).implementation

    def choose(self, device: torch.device, *variant: Hashable) -> Choice:
        key = device, variant
        if key not in self._choices:
            self._choices[key] = self._first_that_passes(device, variant)
        return self._choices[key]

    def _first_that_passes(self, device: torch.device, variant: tuple[Hashable, ...]) -> Choice:
        failures: list[str] = []
        for kernel in self.faster:
            try:
                if (implementation := _loaded(kernel, device)) is not None:
                    self.prove(implementation, device, *variant)
                    return Choice(kernel.name, implementation, failures)
            except Exception as error:  # whatever a library raises, the next kernel may serve
                failures.append(f"{kernel.name} is not used for {self.name}: {first_line(error)}")
        return Choice("plain", self.plain, failures)

    def prove(self, implementation: Any, device: torch.device, *variant: Hashable) -> None:
        """Raises unless it agrees, in bf16, with the plain form in fp32."""
        found = self._run(implementation, device, torch.bfloat16, variant)
        expected = self._run(self.plain, device, torch.float32, variant)
        for number, (ours, exact) in enumerate(zip(found, expected, strict=True), 1):
            if ours.shape != exact.shape:
                raise ArithmeticError(f"its result {number} has the shape {list(ours.shape)}")
            error = float((ours.float() - exact).norm() / exact.norm())
            if not error <= self._tolerance:
                raise ArithmeticError(f"its result {number} is off by {error:.0e} of its size")

    def _run(
        self,
        implementation: Any,
        device: torch.device,
        dtype: torch.dtype,
        variant: tuple[Hashable, ...],
    ) -> list[Tensor]:
        generator = torch.Generator().manual_seed(0)

        def draw(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator).bfloat16().to(device, dtype)

        with torch.enable_grad():
            return [each.detach() for each in self._exercise(implementation, draw, *variant)]


def _loaded(kernel: Kernel, device: torch.device) -> Any:
    try:
        return kernel.load(device)
    except ImportError:
        return None


def choose_for(model: torch.nn.Module, device: torch.device, *others: Any) -> dict[str, Choice]:
    """Modules and `others` list what they need in `operations`, each as (operation, *variant)."""
    owners = *model.modules(), *others
    needs = {need: None for each in owners for need in getattr(each, "operations", ())}
    choices = {}
    for operation, *variant in needs:
        if device.type == "cpu" and not any(kernel.serves_cpu for kernel in operation.faster):
            continue
        choice = operation.choose(device, *variant)
        choices[" ".join(map(str, [operation.name, *variant]))] = choice
        if device.type == "cpu":
            operation._on_cpu[tuple(variant)] = choice.implementation
    return choices
