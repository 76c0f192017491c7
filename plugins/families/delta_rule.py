"""The gated delta rule's kernels: flash-linear-attention, if that is installed, or scans.py."""

from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lightron_core.api.kernels import Kernel, Operation
from lightron_core.api.parallel import Places
from lightron_plugins.families.scans import scan


def _load(device: torch.device) -> Any:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    return partial(_on_documents, chunk_gated_delta_rule)


def _on_documents(
    kernel: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    places: Places,
    log_beta: Tensor,
) -> Tensor:
    """The library wants one row of documents end to end, and a query and key for each head."""

    def find_borders() -> Tensor:
        starts = np.flatnonzero(np.diff(places.document, prepend=-2))
        return torch.from_numpy(np.append(starts, places.document.size)).to(v.device)

    def flat(x: Tensor) -> Tensor:
        return x.flatten(2, 3).flatten(0, 1).unsqueeze(0)

    q, k = (flat(x.to(v.dtype).unsqueeze(3).expand(*v.shape[:4], -1)) for x in (q, k))
    out, _ = kernel(
        q,
        k,
        flat(v),
        g=flat(log_decay),
        beta=flat(log_beta.exp().to(v.dtype)),
        scale=1.0,
        cu_seqlens=places.remember("borders", find_borders),
    )
    return out.reshape(v.shape)


def _exercise(rule: Any, random: Any, key: int, value: int) -> list[Tensor]:
    places = Places(np.arange(150), np.array([[0] * 37 + [37] + [38] * 112, [0] * 131 + [-1] * 19]))
    q, k = (F.normalize(random(2, 150, 2, key).float(), dim=-1) for _ in range(2))
    log_decay, log_beta = (F.logsigmoid(random(2, 150, 2, 2).float() + n) for n in (3, 0))
    inputs = [x.requires_grad_() for x in (q, k, random(2, 150, 2, 2, value), log_decay, log_beta)]
    out = rule(*inputs[:4], places, inputs[4])
    out = out[torch.from_numpy(places.document >= 0)]  # nothing reads what padding gives
    return [out, *torch.autograd.grad(out, inputs, random(*out.shape))]


DELTA_RULE = Operation("delta rule", scan, [Kernel("flash-linear-attention", _load)], _exercise)
