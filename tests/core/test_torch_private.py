"""torch's private names stand in files of their own, and still do what Lightron relies on."""

import ast
import importlib
import pkgutil

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from helpers import ROOT
from torch import nn
from torch.distributed.fsdp import fully_shard

from lightron_core import torch_private as core
from lightron_core.testing import run_ranks
from lightron_plugins.commands.plan import torch_private as plan
from lightron_plugins.compile import torch_private as compiler
from lightron_plugins.families import torch_private as families
from lightron_plugins.fsdp2 import torch_private as fsdp2

SOURCES = [*ROOT.glob("lightron_core/**/*.py"), *ROOT.glob("plugins/**/*.py")]


def private_imports(text):
    """ruff's SLF rule finds private attributes, but not private imports."""
    names = []
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            module = getattr(node, "module", None)
            names += [f"{module}.{each.name}" if module else each.name for each in node.names]
    return [name for name in names if name.startswith("torch.") and "._" in name]


def test_no_other_file_imports_a_private_name():
    found = {file.name for file in SOURCES if private_imports(file.read_text())}
    assert found == {"torch_private.py"}


@pytest.mark.parametrize(
    "plugin", ["fp8", "kernels", "fsdp2", "compile", "families", "commands.plan", "quantize"]
)
def test_each_plugins_names_exist(plugin):
    module = importlib.import_module(f"lightron_plugins.{plugin}.torch_private")
    assert all(value is not None for name, value in vars(module).items() if name[0] != "_")


def test_cpu_attention_gives_the_log_sum_exp_and_the_gradients():
    q, k, v = (torch.randn(1, 2, 5, 4, dtype=torch.float64, requires_grad=True) for _ in range(3))
    out, log_sum = core.cpu_attention(q, k, v)
    torch.testing.assert_close(log_sum, (q @ k.mT / 2).logsumexp(-1))
    found = core.cpu_attention_backward(torch.ones_like(out), q, k, v, out, log_sum, 0.0, False)
    expected = torch.autograd.grad(F.scaled_dot_product_attention(q, k, v).sum(), (q, k, v))
    torch.testing.assert_close(found, expected)


def test_lists_of_tensors_are_changed_in_place():
    first, second = [torch.ones(2)], [torch.zeros(2)]
    core.multiply_all(first, 3.0)
    core.copy_all(second, first)
    assert second[0].tolist() == [3, 3]


def test_hooks_are_seen():
    module, hook = nn.Linear(1, 1), lambda *_: None
    assert not core.has_gradient_hooks(module.weight)
    module.weight.register_hook(hook)
    module.bias.register_post_accumulate_grad_hook(hook)
    module.register_forward_hook(hook)
    assert core.has_gradient_hooks(module.weight) and core.has_gradient_hooks(module.bias)
    assert core.count_forward_hooks(module) == (0, 1) and [*core.forward_hooks(module)] == [hook]


def test_the_names_in_a_checkpoints_index_exist():
    assert all(pkgutil.resolve_name(name) for name in (*core.NAMES_IN_DCP_INDEX, "torch._dynamo"))


def test_a_silent_group_is_any_rank():
    core.start_silent_group(5, 8)
    try:
        assert (dist.get_rank(), dist.get_world_size()) == (5, 8)
        assert isinstance(core.default_store(), dist.Store)
    finally:
        dist.destroy_process_group()


def test_the_compilers_switches():
    graphs = []
    double = torch.compile(lambda x: 2 * x, backend=lambda graph, _: graphs.append(1) or graph)
    with core.allowing_graphs(3):
        assert torch._dynamo.config.recompile_limit == 3 and not core.is_compiler_off()
        for length in (3, 4):
            core.may_vary(x := torch.ones(length), [0])
            double(x)
    assert len(graphs) == 1
    with torch.compiler.set_stance("force_eager"):
        assert core.is_compiler_off()


def test_fake_tensors_are_told_from_real_ones():
    with plan.FakeMode():
        fake = torch.ones(2)
        with plan.real_tensors():
            real = torch.ones(2)
    assert [core.has_values(x) for x in (real, fake, real.to("meta"))] == [True, False, False]
    assert [*map(plan.is_fake_on_a_device, plan.leaves_of({"a": [fake, real]}))] == [True, False]


def test_autograd_runs_inside_an_operator():
    @torch.library.custom_op("lightron_test::has_graph", mutates_args=())
    def has_graph(x: torch.Tensor) -> torch.Tensor:
        with compiler.with_autograd(), torch.enable_grad():
            return torch.tensor((x.detach().requires_grad_() * 2).requires_grad)

    compiler.keep_in_order(has_graph)
    assert has_graph(torch.ones(1, requires_grad=True))
    assert compiler.as_inductor_pass(private_imports).uuid()


def test_a_foreign_modules_insides_are_reached():
    outer, inner = nn.Module(), nn.BatchNorm1d(1)
    inner.register_buffer("unsaved", torch.ones(1), persistent=False)
    families.share_children(outer, inner)
    assert outer.weight is inner.weight and outer.running_mean is inner.running_mean
    assert families.is_saved(inner, "running_mean") and not families.is_saved(inner, "unsaved")
    assert families.writes_in_place(torch.ops.aten.normal_.default)
    assert not families.writes_in_place(torch.ops.aten.mul.Tensor)


def gradient_after_dropping_one(world):
    world.connect("cpu")
    layer = fully_shard(nn.Linear(2, 2, bias=False))
    layer.set_requires_gradient_sync(False)
    layer(torch.full((1, 2), 7.0)).sum().backward()
    fsdp2.drop_gradients(layer)
    layer.set_requires_gradient_sync(True)
    layer(torch.ones(1, 2)).sum().backward()
    return layer.weight.grad.to_local().tolist()


def test_fsdp2s_unreduced_gradients_can_be_dropped():
    assert run_ranks(gradient_after_dropping_one, 2) == [[[1, 1]]] * 2
