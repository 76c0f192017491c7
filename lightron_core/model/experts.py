"""Experts: MLPs whose matrices are stacked, and applied to tokens that are sorted by expert."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightron_core.engine.gradients import gradient_of
from lightron_core.engine.layout import even_share
from lightron_core.engine.protocols import Backlog
from lightron_core.engine.rounding import rounded
from lightron_core.model.activations import GATING, activate
from lightron_core.model.declarations import Region
from lightron_core.model.kernels import Operation
from lightron_core.model.linear import Decode, add_product, bypasses_autograd
from lightron_core.model.spec import Spec
from lightron_core.parameters import declare
from lightron_core.torch_private import has_values


def read_counts(counts: Tensor, expected_total: int) -> list[int]:
    """`counts`, flat and on the host. If they have no values, they are taken to be even."""
    if not has_values(counts):
        return [len(even_share(expected_total, counts.numel(), i)) for i in range(counts.numel())]
    return counts.flatten().tolist()


def _add_in_two_passes(totals: Tensor, products: Tensor, counts: Tensor) -> None:
    """The grouped matmul may leave the product of an expert without tokens unwritten."""
    totals += products.masked_fill_(counts == 0, 0)


def _exercise_sums(add: Any, random: Any) -> list[Tensor]:
    totals, products = random(3, 40).float(), random(3, 40)
    products[1] = torch.nan
    add(totals, products, torch.tensor([[2], [0], [1]], device=totals.device))
    return [totals]


EXPERT_SUMS = Operation("experts' gradients", _add_in_two_passes, [], _exercise_sums)


class ExpertGroups:
    """Which rows belong to which expert."""

    def __init__(
        self, counts: Tensor, x: Tensor, weights: Sequence[Tensor], matmul: Any = torch.matmul
    ) -> None:
        self.counts = counts
        self._tokens = len(x)
        self._matmul = matmul
        is_aligned = all(size % 8 == 0 for weight in weights for size in weight.shape[1:])
        self.fused = is_aligned and len(x) > 0 and matmul is torch.matmul and GROUPED.on(x)

    @cached_property
    def ends(self) -> Tensor:
        return self.counts.cumsum(0, dtype=torch.int32)

    @cached_property
    def rows(self) -> list[slice]:
        """Reading them makes the host wait for the device."""
        borders = accumulate(read_counts(self.counts, self._tokens), initial=0)
        return [slice(*pair) for pair in pairwise(borders)]

    def for_each_token(self, values: Tensor, tokens: int) -> Tensor:
        """[experts, ...] as [tokens, ...]."""
        return values.repeat_interleave(self.counts, dim=0, output_size=tokens)

    def multiply(self, x: Tensor, matrices: Tensor) -> Tensor:
        if self.fused:
            return F.grouped_mm(x, matrices, offs=self.ends)
        y = x.new_empty(len(x), matrices.shape[-1])
        for rows, matrix in self._busy(matrices):
            if self._matmul is torch.matmul:
                torch.mm(x[rows], matrix, out=y[rows])
            else:
                y[rows] = self._matmul(x[rows], matrix)
        return y

    def add_products(self, totals: Tensor, gradient: Tensor, x: Tensor) -> None:
        if self.fused:
            products = F.grouped_mm(gradient.T, x, offs=self.ends)
            EXPERT_SUMS.on(products)(
                totals.view(len(totals), -1), products.flatten(1), self.counts[:, None]
            )
            return
        for rows, total in self._busy(totals):
            if self._matmul is torch.matmul:
                add_product(total, gradient[rows].T, x[rows], total.dtype)
            else:
                total += self._matmul(gradient[rows].T, x[rows])

    def without_idle(self, stacked: Tensor) -> tuple[ExpertGroups, Tensor]:
        """Only the experts that have tokens, unless finding them would make the host wait."""
        if self.fused or not has_values(self.counts):
            return self, stacked
        busy = [number for number, rows in enumerate(self.rows) if rows.stop > rows.start]
        fewer = copy.copy(self)
        vars(fewer)["rows"] = [self.rows[number] for number in busy]
        return fewer, stacked[busy]

    def _busy(self, matrices: Tensor) -> list[tuple[slice, Tensor]]:
        busy = [number for number, rows in enumerate(self.rows) if rows.stop > rows.start]
        if not has_values(self.counts):  # one expert shows the shapes as well as all
            busy = busy[:1]
        return [(self.rows[number], matrices[number]) for number in busy]


def _exercise(is_fused: bool, random: Any) -> list[Tensor]:
    x, matrices, gradient = random(40, 24), random(4, 16, 24), random(40, 16)
    groups = ExpertGroups(torch.tensor([3, 0, 36, 1], device=x.device), x, [], torch.mm)
    groups.fused = is_fused
    totals = random(4, 16, 24).float()
    groups.add_products(totals, gradient, x)
    return [groups.multiply(x, matrices.mT), groups.multiply(gradient, matrices), totals]


GROUPED = Operation("experts", False, [], _exercise)


class _GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, groups: ExpertGroups, experts: Experts, name: str
    ) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None)
        ctx.weight, ctx.groups, ctx.backlog = weight, groups, experts.backlog
        ctx.multiply, ctx.decode = experts.grouped_matmul, experts.decoders.get(name)
        groups, matrices = _matrices(weight, groups, ctx.decode, x.dtype)
        return ctx.multiply(groups, x, matrices.mT)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        [x], weight, groups = ctx.saved_tensors, ctx.weight, ctx.groups
        gradient = gradient.contiguous()
        weight_gradient = None
        if x is not None and bypasses_autograd(weight):
            ctx.backlog.submit(lambda: groups.add_products(gradient_of(weight), gradient, x))
        elif x is not None:
            weight_gradient = torch.zeros_like(weight)
            groups.add_products(weight_gradient, gradient, x)
        busy, matrices = _matrices(weight, groups, ctx.decode, gradient.dtype)
        return ctx.multiply(busy, gradient, matrices), weight_gradient, None, None, None


def _matrices(
    weight: Tensor, groups: ExpertGroups, decode: Decode | None, dtype: torch.dtype
) -> tuple[ExpertGroups, Tensor]:
    if not decode:
        return groups, rounded(weight, dtype)
    groups, stored = groups.without_idle(weight)
    return groups, decode(stored, dtype)


class Experts(Region):
    gate_proj: Tensor
    up_proj: Tensor
    down_proj: Tensor

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        experts, ffn = ("experts", spec.experts), ("ffn", spec.expert_ffn)
        hidden = "hidden", spec.hidden
        if spec.gated:
            declare(self, "gate_proj", [experts, ffn, hidden], spec.init)
        declare(self, "up_proj", [experts, ffn, hidden], spec.init)
        declare(self, "down_proj", [experts, hidden, ffn], spec.init)
        self._activation, self._gated = spec.activation, spec.gated
        self.adds_bias = True
        self.backlog = Backlog()
        self.dispatch: Callable[[Tensor, Tensor], Tensor] = lambda x, n: self.compute(x, n)
        self.matmul: Callable[[Tensor, Tensor], Tensor] = torch.matmul
        self.grouped_matmul: Callable[..., Tensor] = ExpertGroups.multiply
        self.operations: list[tuple[Any, ...]] = [
            (GROUPED,),
            (EXPERT_SUMS,),
            (GATING, spec.activation),
        ]
        self.decoders: Mapping[str, Decode] = {}
        self._meanwhile: list[Callable[[], None]] = []

    def do_meanwhile(self, work: Callable[[], None]) -> None:
        """Keep `work` for the next `run_meanwhile`."""
        self._meanwhile[:] = [work]

    def run_meanwhile(self) -> None:
        """For a plugin that sends the tokens away: do the layer's other work while they travel."""
        while self._meanwhile:
            self._meanwhile.pop()()

    def compute(self, x: Tensor, counts: Tensor) -> Tensor:
        """Apply the experts on this rank to [tokens, hidden], sorted by them."""
        matrices = [  # for their shapes
            self.decoders[name](each[:0], x.dtype) if name in self.decoders else each
            for name, each in self.named_parameters()
            if each.ndim == 3
        ]
        return self.apply_all(x, ExpertGroups(counts, x, matrices, self.matmul))

    def apply_all(self, x: Tensor, groups: ExpertGroups) -> Tensor:
        """What each expert computes. A family with other experts overrides it."""
        if self._gated:
            gate, up = (self.project(name, x, groups) for name in ("gate_proj", "up_proj"))
            inner = activate(self._activation, gate, up)
        else:
            inner = activate(self._activation, self.project("up_proj", x, groups))
        return self.project("down_proj", inner, groups)

    def project(self, name: str, x: Tensor, groups: ExpertGroups) -> Tensor:
        """Each token times its expert's matrix in the parameter `name`."""
        return _GroupedLinear.apply(x, getattr(self, name), groups, self, name)

    def forward(self, x: Tensor, weights: Tensor, order: Tensor, counts: Tensor) -> Tensor:
        """`order` lists the (token, choice) pairs of `weights` that count, sorted by expert."""
        flat = x.flatten(0, 1)
        tokens = order // weights.shape[-1]
        outputs = self.dispatch(flat.index_select(0, tokens), counts)
        outputs = outputs * weights.flatten().index_select(0, order).to(x.dtype).unsqueeze(-1)
        mixed = torch.zeros_like(flat).index_add_(0, tokens, outputs)
        return mixed.view_as(x).clone()  # FSDP2 warns of a module that returns a view
