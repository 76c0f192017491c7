"""Sparse attention: its tiles against whole matrices, its choices, and the indexer's loss."""

import math
import random

import numpy as np
import pytest
import torch
import transformers
from helpers import check_stack, load_reference, metrics, quick_only, stack, stored, write_jsonl
from safetensors.torch import load_file

from lightron_core import Engine, LightronError, export
from lightron_core.batches import PADDING, Places
from lightron_core.testing import assert_equal_to_one_process, tiny_config, train
from lightron_core.testing.parity import assert_equal_to_transformers
from lightron_plugins.families.sparse.attending import Plan, Reach, attend
from lightron_plugins.families.sparse.choosing import NONE, choose
from lightron_plugins.families.sparse.rows import Rows
from lightron_plugins.families.their_modules import StayInFp64

INDEXED = ["deepseek_v32", "glm_moe_dsa", "qwen4_text", "deepseek_v4", "glm5_next"]


def draw_places(rng):
    """Packed rows with padding, of which this rank may have two stretches."""
    length = rng.choice([1, 7, 300, 600])
    documents = np.full((2, length), PADDING)
    for row in documents:
        start, end = 0, rng.choice([length, rng.randint(0, length)])
        while start < end:
            size = rng.choice([1, 2, 50, 600])
            row[start : min(start + size, end)] = start
            start += size
    whole, quarter = Places(np.arange(length), documents), length // 4
    ends = [*range(quarter), *range(length - quarter, length)]
    return whole.select(ends) if quarter and rng.random() < 0.5 else whole


@pytest.mark.parametrize("seed", range(12))
def test_tiles_choose_and_attend_as_whole_matrices_do(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    places, rate, count = draw_places(rng), rng.choice([1, 1, 3, 16]), rng.choice([1, 4, 40])
    rows, length, own = (
        Rows(places, torch.device("cpu")),
        len(places.whole.index),
        len(places.index),
    )
    # Small integers make many scores equal.
    sizes = (2, own, 2, 3), (2, own, 2), (2, math.ceil(length / rate), 3)
    index = [torch.randint(-1, 2, size).double() for size in sizes]
    chosen = choose(*index, rows, rate, count)

    sees = torch.zeros(2, own, length, dtype=torch.bool)
    for row, column in np.ndindex(2, own):
        at = int(places.index[column])
        start = at if places.document[row, column] == PADDING else int(places.document[row, column])
        ends = range(start + rate - 1, at + 1, rate)
        scores = (index[1][row, column] @ (index[0][row, column] @ index[2][row].T).relu()).tolist()
        best = sorted(sorted(ends, key=lambda end: -scores[end // rate])[:count])
        slots = [end // rate for end in best]
        assert chosen[row, column].tolist() == slots + [NONE] * (count - len(slots))
        for end in best:
            sees[row, column, end + 1 - rate : end + 1] = True
        sees[row, column, start + len(ends) * rate : at + 1] = True

    shapes = (2, own, 4, 5), (4,), (2, length, 2, 7)
    q, sinks, memory = inputs = [torch.randn(each).double().requires_grad_() for each in shapes]
    out = attend(q, sinks, chosen, Plan(rows, [Reach(chosen_rate=rate)], 3), [memory])
    by_head = memory.repeat_interleave(2, 2)
    scores = torch.einsum("rthd,rnhd->rthn", q, by_head[..., :5])
    scores = scores.masked_fill(~sees[:, :, None], -math.inf)
    weights = torch.cat([scores, sinks[:, None].expand(2, own, 4, 1)], -1).softmax(-1)[..., :-1]
    expected = torch.einsum("rthn,rnhd->rthd", weights, by_head[..., -3:])
    gradient = torch.randn_like(out)
    torch.testing.assert_close(
        *((each, *torch.autograd.grad(each, inputs, gradient)) for each in (out, expected))
    )


@pytest.mark.long_after_first
@pytest.mark.parametrize("family", quick_only([*INDEXED, "kimi_linear"], 3, 5))
def test_long_documents_equal_transformers(tmp_path, family):
    assert_equal_to_transformers(tiny_config(tmp_path, [], family, training={"seq_length": 300}))


def test_a_shared_choice_travels_between_pipeline_stages(tmp_path):
    plugins = stack("tp: {size: 2, sequence_parallel: true}, pp: {size: 2, split: [2, 2]}")
    assert_equal_to_one_process(tiny_config(tmp_path, plugins, "glm_moe_dsa"))


def test_a_plugin_that_splits_the_sequence_and_does_not_know_it_is_refused(tmp_path):
    (file := tmp_path / "halves.py").write_text(
        "from lightron_core.api.parallel import Plugin, hookimpl\n"
        "class Halves(Plugin):\n"
        "    @hookimpl\n"
        "    def build_mesh(self, layout): layout.add_axis(self, 'sequence', 2)\n"
    )
    with pytest.raises(LightronError, match=r"SparseLatentAttention\) mixes tokens"):
        check_stack(tiny_config(tmp_path, [f"{file}:Halves"], "deepseek_v32"), 2)


def changed_by_training(config):
    with Engine(config) as engine:
        before = {name: each.clone() for name, each in engine.weights()}
        engine.train_step()
        return {name for name, each in engine.weights() if not each.equal(before[name])}


def test_only_its_own_loss_moves_an_indexer(tmp_path):
    plain, sparse, dense = (
        changed_by_training(tiny_config(tmp_path, stack(text), "deepseek_v32"))
        for text in ("", "indexer-loss", "indexer-loss: {dense: true}")
    )
    assert not any("indexer" in name for name in plain)
    assert dense == sparse - plain and len(dense) == 3 * 5


@pytest.mark.parametrize("dense", [False, True])
def test_the_loss_is_the_divergence_from_transformers_attention(tmp_path, dense):
    changes = {"num_hidden_layers": 1, "index_topk": 99 if dense else 4}
    config = tiny_config(
        tmp_path, [{"indexer-loss": {"dense": dense}}], "deepseek_v32", model_config=changes
    )
    ids = [(7 * n * n + n) % 53 for n in range(20)]
    with Engine(
        config.changed(model={"config": config.model.config | {"index_topk": 4}})
    ) as engine:
        engine.save()
        found = engine.forward_backward([{"input_ids": ids}])["aux_loss"]
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        export(config.output_dir, tmp_path / "out", "float64"),
        attn_implementation="eager",
        index_topk=changes["index_topk"],
    ).double()
    module, seen = transformers.models.deepseek_v32.modeling_deepseek_v32, []
    select = module.select_indexer_tokens
    with pytest.MonkeyPatch.context() as patch, StayInFp64():
        patch.setattr(
            module, "select_indexer_tokens", lambda *a, **k: seen.append(a[0]) or select(*a, **k)
        )
        [weights] = theirs(torch.tensor([ids]), output_attentions=True, use_cache=False).attentions
    target = weights[0].mean(0)
    logs = seen[0][0].masked_fill(target == 0, -math.inf).log_softmax(-1)
    expected = (target * (target.log() - logs))[target > 0].sum() / len(target)
    assert found == pytest.approx(expected.item(), rel=1e-6)


LOSS_STACKS = [
    ("deepseek_v4", "indexer-loss, recompute, tp: {size: 2, sequence_parallel: true}, cp-ring 2"),
    ("qwen4_text", "indexer-loss: {dense: true}, cp-ulysses 2, fsdp2 2"),
    ("glm_moe_dsa", "indexer-loss, tp 2, pp: {size: 2, schedule: zero-bubble}, fsdp2 1"),
    ("glm5_next", "lora, indexer-loss, cp-ulysses 2, cp-ring 2, ddp 1"),
    ("deepseek_v4", "indexer-loss: {dense: true}, pp 2, ddp 2"),
    ("qwen4_moe_text", "indexer-loss, tp 3, offload"),
]


@pytest.mark.long
@pytest.mark.parametrize(("family", "text"), quick_only(LOSS_STACKS, 0, 1))
def test_the_loss_equals_one_process_and_finite_differences(tmp_path, family, text):
    assert_equal_to_one_process(tiny_config(tmp_path, stack(text), family))


def test_the_warm_up_lowers_the_loss_and_resumes(tmp_path):
    training = {"total_steps": 12, "eps": 1e-8, "global_batch_size": 4}
    config = tiny_config(
        tmp_path, stack("indexer-loss: {dense: true}"), "qwen4_text", training=training
    )
    train(config.changed(training={"total_steps": 6}))
    train(config)
    losses = [line["aux_loss"] for line in metrics(config)]
    assert losses[-1] < losses[0] / 2
    assert all("indexer" in key for key in stored(config.output_dir) if "optimizer/" in key)


def test_the_loss_is_refused_without_an_indexer(tmp_path):
    with pytest.raises(LightronError, match="this llama has no indexer"):
        check_stack(tiny_config(tmp_path, ["indexer-loss"], "llama"), 1)


def test_indexers_are_trained_after_adapters_and_exported_with_them(tmp_path):
    with pytest.raises(LightronError, match=r"Use the order \[lora, indexer-loss\]"):
        check_stack(tiny_config(tmp_path, ["indexer-loss", "lora"], "deepseek_v32"), 1)
    train(config := tiny_config(tmp_path, ["lora", "indexer-loss"], "deepseek_v32"))
    folder = export(config.output_dir, tmp_path / "adapter", "float64", adapter=True)
    exported, weights = load_file(folder / "adapter_model.safetensors"), stored(config.output_dir)
    name = "model.layers.0.self_attn.indexer.wk.weight"
    assert torch.equal(exported[f"base_model.model.{name}"], weights[f"weights/{name}"])


@pytest.mark.slow
def test_a_pretrained_model_gets_new_indexers(tmp_path):
    sparse = tiny_config(tmp_path, [{"indexer-loss": {"dense": True}}], "deepseek_v32")
    train(dense := tiny_config(tmp_path / "dense", [], "deepseek_v3"))
    keys = {k: v for k, v in sparse.model.config.items() if k.startswith(("index", "model_type"))}
    sparse = sparse.changed(
        model={"name": str(export(dense.output_dir, tmp_path / "v3")), "config": keys}
    )
    with pytest.raises(LightronError, match=r"its weights lack .*indexer"):
        train(sparse)
    train(sparse.changed(plugins=[{"indexer-loss": {"dense": True, "new": True}}]))
    load_reference(export(sparse.output_dir, tmp_path / "v32"))


@pytest.mark.slow
def test_n_grams_keep_their_end_of_text_in_an_export_and_a_teacher_needs_the_same(tmp_path):
    data = {"name": write_jsonl(tmp_path / "text.jsonl", [{"text": "some words " * 40}])}
    sizes = {"model_config": {"vocab_size": 300}}
    train(config := tiny_config(tmp_path, [], "qwen4_moe_text", dataset=data, **sizes))
    teacher = export(config.output_dir, tmp_path / "teacher")
    assert transformers.AutoConfig.from_pretrained(teacher).eos_token_id == 2
    objective = {"distill": {"teacher": str(teacher)}}
    with pytest.raises(LightronError, match="further inputs"):
        train(tiny_config(tmp_path / "student", [], "llama", objective=objective, **sizes))


@pytest.mark.long
def test_a_resume_refuses_another_end_of_text_for_n_grams(tmp_path):
    train(config := tiny_config(tmp_path, [], "qwen4_moe_text", training={"total_steps": 1}))
    longer = config.changed(training={"total_steps": 2})
    with pytest.raises(LightronError, match="eos_token_id: was 2, is now 3"):
        train(longer.changed(model={"config": config.model.config | {"eos_token_id": 3}}))
    train(longer)


@pytest.mark.slow
def test_the_table_that_routes_by_token_grows_with_the_vocabulary(tmp_path):
    train(first := tiny_config(tmp_path / "a", [], "deepseek_v4"))
    model = {"name": str(export(first.output_dir, tmp_path / "out")), "config": {"vocab_size": 60}}
    train(second := tiny_config(tmp_path / "b", stack("tp 2"), "deepseek_v4", model=model))
    old, new = (stored(c.output_dir)["weights/model.layers.0.mlp.tid2eid"] for c in (first, second))
    assert len(new) == 60 and torch.equal(new[:53], old)
