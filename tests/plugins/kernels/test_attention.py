"""The attention kernels against the plain formula, on any cut of packed rows."""

import math
import random
from itertools import pairwise

import numpy as np
import pytest
import torch

from lightron_core import Mask, Places, attend
from lightron_core.model.attention import tiles
from lightron_core.model.attention.table import ATTENTION, CAPPED_ATTENTION
from lightron_plugins.kernels.attention import cudnn, flash
from lightron_plugins.kernels.attention.flash4 import Flash4
from lightron_plugins.kernels.attention.flex import Flex


def plain(q, k, v, visible):
    k, v = (x.repeat_interleave(q.shape[2] // k.shape[2], 2) for x in (k, v))
    scores = torch.einsum("bqhd,bkhd->bqhk", q, k) / math.sqrt(q.shape[-1])
    scores = scores.masked_fill(~visible[:, :, None], -1e9)
    out = torch.einsum("bqhk,bkhd->bqhd", scores.softmax(-1), v)
    return out * visible.any(-1)[..., None, None], scores.logsumexp(-1)


def draw(seed, longest, head_dim=8, **like):
    rng, length = random.Random(seed), random.Random(seed).randint(4, longest)
    document = np.full((2, length), -1)
    for row in document:
        end = rng.choice([length, rng.randint(1, length)])
        for start in sorted({0, *rng.sample(range(end), min(end, rng.randint(0, 3)))}):
            row[start:end] = start
    whole = Places(np.arange(length), document)

    def cut():
        a, b, c, d = sorted(rng.sample(range(length + 1), 4))
        return rng.choice([whole, whole.select([*range(a, b), *range(c, d)])])

    queries = cut()
    mask = Mask(queries, rng.choice([queries, cut()]), rng.choice([None, 1, 3, length // 2]))
    distance = queries.index[:, None] - mask.keys.index
    same = (queries.document[:, :, None] == mask.keys.document[:, None]) & (queries.document >= 0)[
        ..., None
    ]
    visible = torch.tensor(same & (distance >= 0) & (distance < (mask.window or length)))
    torch.manual_seed(seed)
    shapes = [(len(queries.index), 4), (len(mask.keys.index), 2), (len(mask.keys.index), 2)]
    like = {"dtype": torch.float64} | like
    return (
        mask,
        visible,
        [torch.randn(2, *shape, head_dim, **like).requires_grad_() for shape in shapes],
    )


def assert_matches_plain(mask, visible, qkv, tolerance=1e-12):
    real = torch.tensor(mask.queries.document >= 0, device=qkv[0].device)[..., None, None]
    gradient = torch.randn_like(qkv[0]) * real
    results = []
    for out in (
        attend(*qkv, mask),
        plain(*(x.double() for x in qkv), visible.to(real.device))[0].to(gradient),
    ):
        results.append([out * real, *torch.autograd.grad(out, qkv, gradient)])
    torch.testing.assert_close(*results, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("seed", range(20))
def test_tiles(seed):
    assert_matches_plain(*draw(seed, 1200 if seed < 2 else 200))


def flash_forward(q, k, v, borders, _, max_q, max_k, dropout, causal, debug, **window):
    """What CUDA's kernel documents: a band aligned at the bottom right, within each sequence."""
    if borders is not None:
        pieces = [[x[None, a:b] for x in (q, k, v)] for a, b in pairwise(borders)]
        results = [
            flash_forward(*piece, None, None, 0, 0, 0, causal, False, **window) for piece in pieces
        ]
        return torch.cat([out[0] for out, _ in results]), torch.cat(
            [lse[0] for _, lse in results], 1
        )
    ahead = torch.arange(k.shape[1]) - torch.arange(q.shape[1])[:, None] - (k.shape[1] - q.shape[1])
    left = window.get("window_size_left", -1)
    right = 0 if causal else k.shape[1] if left >= 0 else math.inf
    visible = (ahead <= right) & (ahead >= (-left if left >= 0 else -math.inf))
    assert visible.any(-1).all(), "the kernel gives +inf for a query without keys"
    out, lse = plain(q, k, v, visible[None])
    return out, lse.mT


def flash_backward(gradient, q, k, v, out, lse, *rest, **window):
    with torch.enable_grad():
        qkv = [x.detach().requires_grad_() for x in (q, k, v)]
        own_out, own_lse = flash_forward(*qkv, *rest[:6], False, **window)
        share = (own_lse - lse).exp().mT[..., None]  # of these keys in the merged softmax
        return torch.autograd.grad((share * (own_out - out) * gradient).sum(), qkv)


@pytest.mark.parametrize("seed", range(60))
def test_flash_calls_on_a_stand_in_for_the_kernel(monkeypatch, seed):
    monkeypatch.setattr(ATTENTION, "plain", flash)
    monkeypatch.setattr(flash, "flash_forward", flash_forward)
    monkeypatch.setattr(flash, "flash_backward", flash_backward)
    assert_matches_plain(*draw(seed, 40))


class Flash4Interface:
    """The arguments and results of flash-attn-4 4.0.0b43, on the stand-in for torch's kernel."""

    @staticmethod
    def _as_torch(causal, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, **window):
        assert set(window) <= {"window_size_left", "window_size_right"}
        window = {"window_size_right": -1, **window} if window else {}
        return (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, 0.0, causal), window

    def _flash_attn_fwd(self, q, k, v, *, return_lse, **named):
        rest, window = self._as_torch(**named)
        out, lse, *_ = flash_forward(q, k, v, *rest, False, **window)
        return out, lse if return_lse else None, None, None, None

    def _flash_attn_bwd(self, q, k, v, out, dout, lse, **named):
        rest, window = self._as_torch(**named)
        return flash_backward(dout, q, k, v, out, lse, *rest, None, None, **window)


@pytest.mark.parametrize("seed", range(20))
def test_flash_4_on_a_stand_in_for_its_interface(monkeypatch, seed):
    monkeypatch.setattr(ATTENTION, "plain", Flash4(Flash4Interface()))
    assert_matches_plain(*draw(seed, 40))


@pytest.mark.parametrize("seed", range(8))
def test_flash_calls_fit_the_real_operators_on_fake_tensors(seed):
    from torch._subclasses.fake_tensor import FakeTensorMode

    mask, _, real = draw(seed, 40)
    # A build without CUDA cannot slice even a fake CUDA tensor, as cut rows need.
    device = "cuda" if mask.keys is mask.queries and not mask.keys.uncut else "meta"
    with FakeTensorMode():
        q, k, v = (torch.empty(x.shape, dtype=torch.bfloat16, device=device) for x in real)
        assert ATTENTION.on(q, 8) is not tiles
        out, lse = flash.forward(q, k, v, mask)
        gradients = flash.backward(out, q, k, v, out, lse, mask)
    assert (lse.shape, lse.dtype) == (q.shape[:3], torch.float32)
    assert [(x.shape, x.dtype) for x in (out, *gradients)] == [
        (x.shape, x.dtype) for x in (q, q, k, v)
    ]


def test_the_proof_passes_the_stand_in_and_catches_a_window_that_is_off_by_one(monkeypatch):
    def rounding(kernel, shift):
        def call(*arguments, **window):
            wide = (
                x.float() if torch.is_tensor(x) and x.is_floating_point() else x for x in arguments
            )
            window = {key: size + shift * ("left" in key) for key, size in window.items()}
            first, *rest = kernel(*wide, **window)
            return first.bfloat16(), *rest

        return call

    monkeypatch.setattr(flash, "flash_backward", rounding(flash_backward, 0))
    monkeypatch.setattr(flash, "flash_forward", rounding(flash_forward, 0))
    ATTENTION.prove(flash, torch.device("cpu"), 8)
    monkeypatch.setattr(flash, "flash_forward", rounding(flash_forward, 1))
    with pytest.raises(ArithmeticError, match="is off by"):
        ATTENTION.prove(flash, torch.device("cpu"), 8)


def test_cudnns_calls_fit_the_real_operators_on_tensors_without_values():
    places = Places(np.arange(256), np.zeros((2, 256), dtype=int))
    q, k = (torch.empty(2, 256, heads, 8, dtype=torch.bfloat16, device="meta") for heads in (4, 2))
    out, lse = cudnn.forward(q, k, k, Mask(places, places))
    gradients = cudnn.backward(out, q, k, k, out, lse, Mask(places, places))
    assert [x.shape for x in (lse, out, *gradients)] == [
        q.shape[:3],
        q.shape,
        q.shape,
        k.shape,
        k.shape,
    ]


@pytest.mark.slow
def test_flex_attention_in_torchs_uncompiled_form(monkeypatch):
    from torch.nn.attention import flex_attention

    monkeypatch.setattr(flex_attention, "_validate_device", lambda *_: None)
    CAPPED_ATTENTION.prove(
        Flex(compile_with=lambda function, *_: function), torch.device("cpu"), 16
    )


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 5e-2), (torch.float64, 1e-12)])
def test_on_a_gpu(seed, dtype, tolerance):
    assert_matches_plain(*draw(seed, 600, 64, device="cuda", dtype=dtype), tolerance)


def test_dropout_has_the_gradient_of_the_mask_it_drew():
    mask, _, qkv = draw(3, 8, head_dim=2)
    dropping = Mask(mask.queries, mask.queries, dropout=0.4, seed=5)
    qkv = [qkv[0], *(qkv[0][:, :, n : n + 2].detach().clone().requires_grad_() for n in (0, 2))]
    assert not torch.allclose(
        attend(*qkv, dropping), attend(*qkv, Mask(mask.queries, mask.queries))
    )
    assert torch.autograd.gradcheck(lambda *each: attend(*each, dropping), qkv, fast_mode=True)


def test_other_documents_and_the_future_are_skipped_not_masked():
    places = Places(np.arange(1024), np.arange(1024)[None] // 128 * 128)
    spans = [(tile.queries[1], tile.keys[1]) for tile in tiles._tiles(Mask(places, places))]
    assert sum((q.stop - q.start) * (k.stop - k.start) for q, k in spans) < 0.1 * 1024**2
