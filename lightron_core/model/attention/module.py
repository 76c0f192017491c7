"""The attention block. Head counts are read off the weights, so it works on any part of them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lightron_core.batches import Batch
from lightron_core.engine.opaque import opaque
from lightron_core.model.attention import attend
from lightron_core.model.attention.cached import attend_and_keep
from lightron_core.model.attention.mask import Mask
from lightron_core.model.attention.table import ATTENTION, CAPPED_ATTENTION
from lightron_core.model.declarations import Region, TokenMixer
from lightron_core.model.linear import Linear
from lightron_core.model.norm import RmsNorm
from lightron_core.model.rotary import ROTATION, Phases, rotate
from lightron_core.model.spec import Spec
from lightron_core.parameters import declare

Attend = Callable[[Tensor, Tensor, Tensor, Mask], Tensor]


class Attention(Region, TokenMixer):
    keeps_state = True
    sinks: Tensor | None
    looks_ahead = False
    """It follows `Places.sees_until`."""

    def __init__(self, spec: Spec, window: int | None) -> None:
        super().__init__()
        hidden = "hidden", spec.hidden
        heads = "heads", spec.heads * spec.head_dim
        kv_heads = "kv_heads", spec.kv_heads * spec.head_dim
        self.q_proj = Linear(hidden, heads, spec.init, bias=spec.qkv_bias)
        self.k_proj = Linear(hidden, kv_heads, spec.init, bias=spec.qkv_bias)
        self.v_proj = Linear(hidden, kv_heads, spec.init, bias=spec.qkv_bias)
        self.o_proj = Linear(heads, hidden, spec.init, bias=spec.output_bias)
        one_head = ("head_dim", spec.head_dim), spec.norm_eps, spec.norm_offset
        self.q_norm: nn.Module = RmsNorm(*one_head) if spec.qk_norm else nn.Identity()
        self.k_norm: nn.Module = RmsNorm(*one_head) if spec.qk_norm else nn.Identity()
        if spec.sinks:
            declare(self, "sinks", [("heads", spec.heads)], spec.init)
        else:
            self.sinks = None
        self.units = {"heads": spec.heads, "kv_heads": spec.kv_heads}
        self.head_dim, self.window, self.dropout = spec.head_dim, window, spec.dropout
        self._scale, self._cap = spec.score_scale, spec.score_cap
        self.kernel: Attend = attend
        self.exchange: Attend = lambda q, k, v, mask: self.kernel(q, k, v, mask)
        self._own_exchange = self.exchange

    @property
    def operations(self) -> list[tuple[Any, ...]]:
        return [(CAPPED_ATTENTION if self._cap else ATTENTION, self.head_dim), (ROTATION,)]

    @property
    def has_extras(self) -> bool:
        """Whether its masks have sinks or a cap, which a kernel of one's own must apply."""
        return self.sinks is not None or bool(self._cap)

    @property
    def is_replaced(self) -> bool:
        return self.kernel is not attend or self.exchange is not self._own_exchange

    def forward(self, x: Tensor, batch: Batch, phases: Phases | None) -> Any:
        q, k, v = (self.split(project(x)) for project in (self.q_proj, self.k_proj, self.v_proj))
        q, k = rotate(self.q_norm(q), phases), rotate(self.k_norm(k), phases)
        return self.o_proj(self.attend(q, k, v, batch).flatten(2))

    def split(self, x: Tensor) -> Tensor:
        """[rows, length, heads * head_dim] as [rows, length, heads, head_dim]."""
        return x.unflatten(-1, (-1, self.head_dim))

    def attend(self, q: Tensor, k: Tensor, v: Tensor, batch: Batch) -> Tensor:
        """For subclasses: attention itself, through the seams."""
        if self._scale is not None:  # the kernels divide by the root of the width
            q = q * (self._scale * q.shape[-1] ** 0.5)
        return self._through_seams(q, k, v, batch)

    @opaque(like=lambda self, q, k, v, batch: q)
    def _through_seams(self, q: Tensor, k: Tensor, v: Tensor, batch: Batch) -> Tensor:
        dropout = self.dropout if self.training else 0.0
        seed = int(torch.randint(1 << 60, ())) + self.first_head * 1_000_003 if dropout else 0
        # A copy, since a plugin that shards the parameter may free it before backward.
        sinks = None if self.sinks is None else self.sinks.clone()
        places = batch.places
        ahead = self.looks_ahead and places.sees_until is not None
        mask = Mask(places, places, self.window, dropout, seed, self._cap, sinks, ahead)
        if sampling := places.sampling:  # no axis splits its row, so no token travels
            return attend_and_keep(self, q, k, v, mask, sampling)
        return self.exchange(q, k, v, mask)
