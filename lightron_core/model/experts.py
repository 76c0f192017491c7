"""Experts: MLPs whose matrices are stacked, and applied to tokens that are sorted by expert."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

from lightron_core.engine.gradients import gradient_of
from lightron_core.engine.layout import even_share
from lightron_core.engine.protocols import Backlog
from lightron_core.model import gpu
from lightron_core.model.activations import activate
from lightron_core.model.declarations import Region
from lightron_core.model.linear import add_product, bypasses_autograd
from lightron_core.model.spec import Spec
from lightron_core.parameters import declare


def read_counts(counts: Tensor, expected_total: int) -> list[int]:
    """`counts`, flat and on the host. Fake tensors have no values, and are taken to be even."""
    if is_fake(counts):
        return [len(even_share(expected_total, counts.numel(), i)) for i in range(counts.numel())]
    return counts.flatten().tolist()


class ExpertGroups:
    """Which rows belong to which expert."""

    def __init__(self, counts: Tensor, x: Tensor, weights: Sequence[Tensor]) -> None:
        self.counts = counts
        aligned = all(size % 8 == 0 for weight in weights for size in weight.shape[1:])
        fits = x.dtype == torch.bfloat16 and aligned and len(x) > 0
        self.fused = fits and gpu.has_grouped_matmul(x.device)
        if self.fused:
            self.ends = counts.cumsum(0, dtype=torch.int32)
        else:
            borders = accumulate(read_counts(counts, len(x)), initial=0)
            self.rows = [slice(*pair) for pair in pairwise(borders)]

    def for_each_token(self, values: Tensor, tokens: int) -> Tensor:
        """[experts, ...] as [tokens, ...]."""
        return values.repeat_interleave(self.counts, dim=0, output_size=tokens)

    def multiply(self, x: Tensor, matrices: Tensor) -> Tensor:
        if self.fused:
            return F.grouped_mm(x, matrices, offs=self.ends)
        y = x.new_empty(len(x), matrices.shape[-1])
        for rows, matrix in zip(self.rows, matrices, strict=True):
            if rows.stop > rows.start:
                torch.mm(x[rows], matrix, out=y[rows])
        return y

    def add_products(self, totals: Tensor, gradient: Tensor, x: Tensor) -> None:
        if self.fused:
            products = F.grouped_mm(gradient.T, x, offs=self.ends)
            idle = self.ends.diff(prepend=self.ends.new_zeros(1)) == 0
            totals += products.masked_fill_(idle[:, None, None], 0)  # the kernel may skip them
        else:
            for rows, total in zip(self.rows, totals, strict=True):
                if rows.stop > rows.start:
                    add_product(total, gradient[rows].T, x[rows], total.dtype)


class _GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, groups: ExpertGroups, backlog: Backlog
    ) -> Tensor:
        ctx.save_for_backward(x)
        ctx.weight, ctx.groups, ctx.backlog = weight, groups, backlog
        return groups.multiply(x, weight.to(x.dtype).mT)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        [x], weight, groups = ctx.saved_tensors, ctx.weight, ctx.groups
        gradient, weight_gradient = gradient.contiguous(), None
        if weight.requires_grad and bypasses_autograd(weight):
            ctx.backlog.submit(lambda: groups.add_products(gradient_of(weight), gradient, x))
        elif weight.requires_grad:
            groups.add_products(weight_gradient := torch.zeros_like(weight), gradient, x)
        return groups.multiply(gradient, weight.to(x.dtype)), weight_gradient, None, None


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
        """False on all but one of the ranks whose outputs are summed."""
        self.backlog = Backlog()
        self.dispatch: Callable[[Tensor, Tensor], Tensor] = lambda x, n: self.compute(x, n)
        """The seam: from tokens sorted by expert, and every expert's count, to their outputs."""
        self._meanwhile: list[Callable[[], None]] = []

    def run_meanwhile(self) -> None:
        """For a plugin that sends the tokens away: do the layer's other work while they travel."""
        while self._meanwhile:
            self._meanwhile.pop()()

    def compute(self, x: Tensor, counts: Tensor) -> Tensor:
        """Apply the experts on this rank to [tokens, hidden], sorted by them."""
        matrices = [each for each in self.parameters() if each.ndim == 3]
        return self.apply_all(x, ExpertGroups(counts, x, matrices))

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
        return _GroupedLinear.apply(x, getattr(self, name), groups, self.backlog)

    def forward(self, x: Tensor, weights: Tensor, order: Tensor, counts: Tensor) -> Tensor:
        """`order` lists the (token, choice) pairs of `weights` that count, sorted by expert."""
        flat, tokens = x.flatten(0, 1), order // weights.shape[-1]
        outputs = self.dispatch(flat.index_select(0, tokens), counts)
        outputs = outputs * weights.flatten().index_select(0, order).to(x.dtype).unsqueeze(-1)
        mixed = torch.zeros_like(flat).index_add_(0, tokens, outputs)
        return mixed.view_as(x).clone()  # FSDP2 warns of a module that returns a view
