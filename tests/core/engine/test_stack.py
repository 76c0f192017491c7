"""What is refused before any rank starts, and how the ranks are laid out."""

import pytest
from helpers import GPT2, check_stack, stack

from lightron_core import LightronError, Role
from lightron_core.testing import tiny_config

SMOL = {"num_attention_heads": 9, "num_key_value_heads": 3, "hidden_size": 36}


@pytest.mark.parametrize(
    ("text", "ranks", "message"),
    [
        ("fsdp", 2, r"plugins\[0\] fsdp: no such plugin .* 'fsdp2'\?"),
        ("tp: {sise: 2}", 2, r"plugins\[0\] tp: sise: unknown key. Did you mean 'size'\?"),
        ("ddp 2, fsdp2 2, tp 2", 8, r"Use the order \[tp, fsdp2, ddp\]"),
        ("cp-ring 2, cp-ulysses 2", 4, r"Use the order \[cp-ulysses, cp-ring\]"),
        ("tp 2, lora", 2, r"must come after lora, which changes the model"),
        ("ddp 2, ddp 2", 4, r"plugins\[1\] ddp: is listed twice"),
        ("fsdp2, ddp", 4, "Only one plugin may leave it out"),
        ("", 2, "takes 1 rank, but there are 2"),
        ("tp 3, ddp", 7, "multiple of 3 ranks, but there are 7. The nearest count that works is 6"),
        (
            "tp 5",
            5,
            "size 5 cannot split 9 query heads in 3 KV groups. Sizes that work: 1, 2, 3, 6, 9",
        ),
        ("ep 4, ddp", 6, "Sizes that work: 1, 2, 3, 6"),
        ("ep, ddp", 8, "size 8 is more than the 5 experts. Try 4"),
        ("pp 5", 5, "5 stages are too many for 3 layers"),
        ("pp: {split: [1, 1]}", 2, "must deal 3 layers to 2 stages"),
        ("pp: {schedule: 1f1}", 2, r"Did you mean '1f1b'\?"),
        ("pp: {stages_per_rank: 2}", 2, "use `schedule: interleaved`"),
        ("pp: {schedule: 'own_schedules:deadlocking'}", 2, "would deadlock: rank 0 cannot do B"),
        ("pp: {schedule: 'own_schedules:forgetful'}", 2, "rank 0 lacks W"),
        ("lora: {targets: [qproj]}", 1, r"Did you mean 'q_proj'\?"),
        ("pp 2, planted:OtherSchedule", 2, "replaces the schedule, and so does"),
        ("planted:MisspeltHook", 1, r"planted has an unknown hook wrap_modle. .* 'wrap_model'\?"),
        ("planted:UnmarkedHook", 1, "defines wrap_model without @hookimpl"),
        ("planted:WrongArgument", 1, "planted has a faulty hook.*context"),
        ("planted:FromTheFuture", 1, "planted is written for plugin API 99"),
        ("planted:VICTIM", 1, "not a subclass"),
        ("nowhere:Plugin", 1, "importing nowhere failed with ModuleNotFoundError"),
    ],
)
def test_refusals(tmp_path, text, ranks, message):
    with pytest.raises(LightronError, match=message):
        check_stack(tiny_config(tmp_path, stack(text), model_config=SMOL), ranks)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"hiden_size": 3}, r"model.config.hiden_size: .* 'hidden_size'\?"),
        ({"model_type": "lama"}, r"Did you mean 'llama'\?"),
        ({"num_key_value_heads": 4}, "a divisor of the 6 heads"),
        ({"num_hidden_layers": 0}, "expected 1 or more"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({}, "this model has no experts"),
    ],
)
def test_mistakes_in_the_model(tmp_path, model, message):
    with pytest.raises(LightronError, match=message):
        check_stack(tiny_config(tmp_path, stack("ep, ddp"), "llama", model_config=model), 2)


def test_a_number_in_quotation_marks_is_a_number(tmp_path):
    config = tiny_config(tmp_path, [], model_config={"hidden_size": "24", "rms_norm_eps": "1e-3"})
    spec = check_stack(config, 1).model.spec
    assert (spec.hidden, spec.norm_eps) == (24, 1e-3)


def test_a_plugin_that_needs_seams_points_to_the_families(tmp_path):
    config = tiny_config(tmp_path, stack("tp 3"), model={"config": GPT2})
    with pytest.raises(LightronError, match=r"tp: does not support this gpt2.* lists the families"):
        check_stack(config, 3)


def test_axes_follow_the_stack_with_stages_outermost_unless_told(tmp_path):
    config = tiny_config(tmp_path, stack("tp 2, pp 2, ddp"))
    strides = {name: axis.stride for name, axis in check_stack(config, 12).ctx.mesh.axes.items()}
    assert strides == {"tp": 1, "ddp": 2, "pp": 6}
    axes = check_stack(config.changed(mesh_order=["pp", "ddp", "tp"]), 12).ctx.mesh.axes
    assert [axis.stride for axis in axes.values()] == [1, 2, 6]


def test_the_ledger_of_one_rank(tmp_path):
    ctx = check_stack(
        tiny_config(tmp_path, stack("tp 6, ep 2, pp 2, ddp"), model_config=SMOL), 72
    ).ctx
    keys = ctx.ledger["model.layers.0.self_attn.k_proj.weight"]
    assert (keys.shape, keys.box.sizes) == ((18, 36), (6, 36))
    assert ctx.ledger.copies(keys)[:4] == [0, 1, 6, 7]
    experts = ctx.ledger["model.layers.0.mlp.experts.up_proj"]
    assert experts.box.sizes == (3, 2, 36)
    assert {(axis.name, axis.size) for axis in experts.axes(Role.CUT)} == {
        ("tp", 6),
        ("ddp", 2),
        ("pp", 2),
    }
    assert not ctx.ledger["model.norm.weight"].held
    assert 36 in ctx.ledger.copies(ctx.ledger["model.embed_tokens.weight"])
