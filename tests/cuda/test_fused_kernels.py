"""The fused kernels as they compile for an H100: on real widths, after the start-up proof."""

import re

import h100
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from lightron_core import ExpertGroups, fused
from lightron_core.model import activations, rotary
from lightron_plugins import fp8
from lightron_plugins.kernels import inductor
from lightron_plugins.optimizers import adamw_8bit, adamw_bf16
from lightron_plugins.quantize import kernels as dequantising

pytestmark = pytest.mark.cuda_build
FP32 = torch.float32


def gpu(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="cuda:0")


def loss_inputs(tokens, words):
    columns = (gpu(tokens, 1, dtype=dtype) for dtype in (FP32, torch.long, torch.bool))
    return gpu(tokens, words), *columns, gpu(dtype=FP32)


def rope_inputs(tokens, width):
    return gpu(4, tokens, 32, width), *(gpu(4, tokens, 1, width // 2) for _ in range(2)), 1


def sums_inputs(count, width):
    return gpu(count, width, dtype=FP32), gpu(count, width), gpu(count, 1, dtype=torch.long)


def adamw_inputs(rows, width, state=torch.bfloat16):
    tensors = (gpu(rows, width, dtype=dtype) for dtype in (FP32, FP32, state, state))
    return *tensors, gpu(6, dtype=FP32), gpu(dtype=torch.int32)


# A function, what makes its inputs from a number of tokens and a width, and a real width.
KERNELS = {
    "log-sum-exp": (inductor._log_sum_exp, lambda n, w: [gpu(n, w)], 128256),
    "loss gradient": (inductor._to_gradient, loss_inputs, 128256),
    "RoPE": (rotary.turn_as_formula, rope_inputs, 64),
    "gating": (activations._gate, lambda n, w: ["silu", gpu(4, n, w), gpu(4, n, w)], 8192),
    "gating backward": (
        activations._gate_backward,
        lambda n, w: ["silu", *(gpu(n, w) for _ in range(3))],
        768,
    ),
    "experts' gradients": (inductor._add_in_one_pass, sums_inputs, 768 * 128),
    "fp8 rows": (fp8.quantise, lambda n, w: [gpu(n, w)], 4096),
    "fp8 columns": (fp8.quantise, lambda n, w: [gpu(n // 16 * 16, w).T], 4096),
    "AdamW": (adamw_bf16._step, lambda n, w: adamw_inputs(8 * n, w), 128),
    "8-bit AdamW": (adamw_8bit._step, lambda n, w: adamw_inputs(8 * n, w, torch.uint8), 128),
}


def graphs_after_the_proof(run, make_inputs, width, monkeypatch):
    """The source of each graph that serves real inputs."""
    torch._dynamo.reset()
    sources = h100.pretend(monkeypatch)
    with FakeTensorMode():
        run(*make_inputs(37, 72))
        for tokens in (2048, 1999, 4096, 1501):
            run(*make_inputs(tokens, width))
    return sources[1:] or sources


@pytest.mark.parametrize("name", KERNELS)
def test_one_graph_with_vector_loads_serves_any_number_of_tokens(tmp_path, monkeypatch, name):
    function, *inputs = KERNELS[name]
    [source] = graphs_after_the_proof(fused(function), *inputs, monkeypatch)
    kernels = h100.ptx_of(source, tmp_path, monkeypatch)
    assert max(map(h100.widest_load, kernels)) >= 8
    assert not any(re.search(r"(div|rem)\.[su]64", ptx) for ptx in kernels)


@pytest.mark.parametrize("levels", [16, 255])
def test_dequantising_is_one_kernel_for_any_number_of_blocks(tmp_path, monkeypatch, levels):
    def inputs(blocks, width):
        codes = gpu(64 * blocks, width + 4, dtype=torch.uint8)[:, :width]
        return codes, gpu(64 * blocks, 1, dtype=FP32), gpu(1, levels, dtype=FP32), torch.bfloat16

    [source] = graphs_after_the_proof(fused(dequantising._look_up), inputs, 32, monkeypatch)
    assert len(h100.ptx_of(source, tmp_path, monkeypatch)) == 1


def test_the_check_catches_code_for_unknown_widths(tmp_path, monkeypatch):
    function, *inputs = KERNELS["log-sum-exp"]
    [source] = graphs_after_the_proof(torch.compile(function, dynamic=True), *inputs, monkeypatch)
    assert max(map(h100.widest_load, h100.ptx_of(source, tmp_path, monkeypatch))) < 8


def test_fp8s_calls_fit_the_real_operators():
    with FakeTensorMode():
        x, weight = gpu(37, 48), gpu(4, 32, 48)
        groups = ExpertGroups(gpu(4, dtype=torch.long), x, [weight])
        y = fp8._scaled_for_experts(fp8.quantise, groups, x, weight.mT)
        assert fp8._scaled_for_experts(fp8.quantise, groups, y, weight).shape == x.shape
        assert fp8._scaled(fp8.quantise, y.T, x).shape == (32, 48)
