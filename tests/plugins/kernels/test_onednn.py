"""oneDNN's products, which a run takes only on some CPUs."""

import pytest
import torch
import torch.nn.functional as F

from lightron_core import Init, Linear
from lightron_core.model import kernels
from lightron_core.testing import assert_equal_to_one_process, tiny_config
from lightron_plugins.kernels import cpu

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="no oneDNN")


@pytest.mark.parametrize(
    ("length", "dtype", "products"),
    [(256, torch.float32, 6), (255, torch.float32, 0), (256, torch.float64, 0)],
)
def test_a_linear_layer_adds_up_the_same_gradients(monkeypatch, length, dtype, products):
    calls = []
    matmul = cpu.matmul
    monkeypatch.setattr(cpu, "matmul", lambda *pair: calls.append(1) or matmul(*pair))
    layer = Linear(("hidden", 131), ("ffn", 150), Init())
    monkeypatch.setattr(cpu, "suits_this_cpu", lambda: True)
    monkeypatch.setattr(kernels, "_TABLE", kernels._Table())
    kernels.choose_for([layer], torch.device("cpu"), dtype, has_compiler=False)
    calls.clear()  # those of the proof
    torch.manual_seed(0)
    layer.weight = torch.nn.Parameter(torch.randn(150, 131, dtype=dtype))
    weight = layer.weight.detach().double().requires_grad_()

    for _ in range(2):
        wide = torch.randn(2, length, 200, dtype=dtype, requires_grad=True)
        exact = wide.detach().double().requires_grad_()
        gradient = torch.randn(2, length, 150, dtype=dtype)
        y = layer(wide[..., :131]).mul_(2)  # an input with gaps, and an output changed in place
        expected = F.linear(exact[..., :131], weight) * 2
        y.backward(gradient)
        expected.backward(gradient.double())
        pairs = [(y, expected), (wide.grad, exact.grad), (layer.weight.grad, weight.grad)]
        for ours, theirs in pairs:
            assert (ours - theirs).norm() < 1e-6 * theirs.norm()
    assert len(calls) == products


@pytest.mark.skipif(not cpu.suits_this_cpu(), reason="runs on this CPU do not use oneDNN")
@pytest.mark.parametrize(
    "plugin",
    ["ddp", "fsdp2", {"tp": {"sequence_parallel": True}}, {"pp": {"schedule": "zero-bubble"}}],
)
def test_wide_layers_give_the_gradients_of_one_process(tmp_path, plugin):
    widths = {"hidden_size": 132, "intermediate_size": 256, "initializer_range": 0.02}
    rows = {"seq_length": 512, "global_batch_size": 8}
    config = tiny_config(tmp_path, [plugin], "llama", model_config=widths, training=rows)
    assert_equal_to_one_process(config, 2, full=True, precision="fp32")


@pytest.mark.parametrize("tokens", [0, 1, 5, 24, 49])
@pytest.mark.parametrize("outputs", [0, 64, 70, 192])
def test_products_of_few_tokens(tokens, outputs):
    x, weight = torch.randn(1, tokens, 50)[..., :37], torch.randn(outputs, 37)
    for multiply in (cpu._thin_by_onednn, cpu._thin_by_mkl):
        torch.testing.assert_close(multiply(x, weight), F.linear(x, weight))
