from collections import Counter

import pytest
import torch
import torch._inductor.metrics
from helpers import OWN_FAMILIES, metrics, quick_only, split_backward, stack

from lightron_core import Engine, Plugin, hookimpl
from lightron_core.run.launch import RankFailure
from lightron_core.testing import assert_equal_to_one_process, run_ranks, tiny_config, train

TRACED = "compile: {backend: aot_eager}"
SEQUENCE_PARALLEL = "tp: {size: 2, sequence_parallel: true}"
COUNTER = f"{__file__}:CountsGraphs"


class CountsGraphs(Plugin):
    @hookimpl(wrapper=True)
    def schedule_step(self, step):
        done = yield
        counters = torch._dynamo.utils.counters
        step.metrics["graphs"] = counters["stats"]["unique_graphs"]
        step.metrics["breaks"] = list(counters["graph_break"])
        step.metrics["kernels"] = torch._inductor.metrics.generated_kernel_count
        return done


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "family"),
    [
        (f"recompute, {TRACED}, fsdp2 2", "llama"),
        (f"{TRACED}, cp-ulysses 2, pp: {{size: 2, schedule: zero-bubble}}", "llama"),
        (f"{SEQUENCE_PARALLEL}, ep 2, fsdp2 2, {TRACED}", "qwen3_moe"),
        (f"lora, {TRACED}, tp 2, cp-ring 2, ddp 2", "qwen2"),
        (f"recompute: {{mode: selective}}, {TRACED}, ddp 2", "mixtral"),
        ("compile, tp 2", "olmo2"),
        ("compile, pp: {size: 2, schedule: zero-bubble}", "gpt_oss"),
    ],
)
def test_it_composes(tmp_path, text, family):
    patient = {"hang_timeout": 900}  # a stage waits while the one before it compiles
    assert_equal_to_one_process(tiny_config(tmp_path, stack(text), family, training=patient))


@pytest.mark.long
@pytest.mark.parametrize(
    ("text", "family"),
    quick_only(
        [
            (f"{SEQUENCE_PARALLEL}, ep 1, {TRACED}", "mixtral"),
            (f"lora, recompute, {TRACED}, cp-ring 2, ep 2, fsdp2 1", "mixtral"),
            (f"{TRACED}, cp-ulysses 2, ddp 1", "llama"),
        ],
        0,
    ),
)
def test_all_layers_share_one_graph_whatever_the_lengths_and_documents(tmp_path, text, family):
    training = {"global_batch_size": 4, "total_steps": 8, "seq_length": 30}
    plugins = [*stack(text), COUNTER]
    config = tiny_config(tmp_path, plugins, family, dataset={"packing": "none"}, training=training)
    train(config)
    last = metrics(config)[-1]
    assert (last["graphs"], last["breaks"], last["kernels"]) == (1, [], 0)


@pytest.mark.slow
@pytest.mark.parametrize("family", OWN_FAMILIES)
def test_no_family_breaks_the_graph_or_changes_its_gradients(tmp_path, family):
    training = {"total_steps": 2, "global_batch_size": 2}
    plain, compiled = (
        tiny_config(tmp_path / name, plugins, family, training=training)
        for name, plugins in (("plain", []), ("compiled", [*stack(TRACED), COUNTER]))
    )
    train(plain)
    train(compiled)
    assert metrics(compiled)[-1]["breaks"] == []
    for key in ("loss", "grad_norm"):
        assert metrics(compiled)[-1][key] == pytest.approx(metrics(plain)[-1][key], rel=1e-9)


@pytest.mark.slow
def test_inductors_one_graph_still_postpones_weight_gradients(tmp_path):
    config = tiny_config(tmp_path, ["compile", COUNTER], "llama")
    assert run_ranks(split_and_count, 1, config) == [([0, 1], 1)]


def split_and_count(world, config):
    shares = split_backward(world, config)
    return shares, torch._dynamo.utils.counters["stats"]["unique_graphs"]


class LossFromWithinExperts(Plugin):
    @hookimpl
    def wrap_model(self, model):
        def add_loss(module, inputs, output):
            self.step.add_loss(output.sum())

        model.blocks()[0].mlp.experts.register_forward_hook(add_loss)

    @hookimpl(wrapper=True)
    def schedule_step(self, step):
        self.step = step
        return (yield)


@pytest.mark.slow
def test_a_gradient_that_would_be_lost_is_an_error(tmp_path):
    plugins = [*stack(TRACED), f"{__file__}:LossFromWithinExperts"]
    with pytest.raises(RankFailure, match="a compiled layer cannot differentiate"):
        train(tiny_config(tmp_path, plugins, "mixtral"))


def operators_of_a_step(world, config):
    with Engine(config, world) as engine:
        engine.train_step()
        with torch.profiler.profile() as profile:
            engine.train_step()
    names = (event.name for event in profile.events())
    calls = Counter(name.removeprefix("lightron::") for name in names if "lightron::" in name[:10])
    return torch._dynamo.utils.counters["stats"]["unique_graphs"], calls


@pytest.mark.long_after_first
@pytest.mark.parametrize(("text", "trained"), [(TRACED, 7), (f"lora, {TRACED}", 8)])
def test_a_layer_leaves_its_graph_only_for_attention_and_weight_gradients(tmp_path, text, trained):
    training = {"global_batch_size": 2, "micro_batch_size": 2}
    config = tiny_config(tmp_path, stack(text), "llama", training=training)
    [(graphs, calls)] = run_ranks(operators_of_a_step, 1, config)
    layers = 3
    assert calls == {"opaque": layers, "opaque_backward": layers, "side_effect": trained * layers}
    assert graphs == 1
