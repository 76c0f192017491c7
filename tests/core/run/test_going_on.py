"""What a resume, a phase and a branch accept, and what they must not."""

import json
import shutil
from types import SimpleNamespace

import pytest
from helpers import check_stack, console_of, losses, metrics, save_reference, write_jsonl
from rows import corpus_of, first_rows
from s3 import Moto, serving

from lightron_core import (
    Attention,
    AxisOptions,
    Engine,
    LightronError,
    Plugin,
    hookimpl,
    load_config,
)
from lightron_core.checkpoint.folder import CheckpointFolder, checkpoint_in
from lightron_core.remote import as_path
from lightron_core.run.branching import branch
from lightron_core.run.identity import changes_since
from lightron_core.run.same_run import has_same_section
from lightron_core.testing import tiny_config, train


def until(config, steps):
    return config.changed(training={"total_steps": steps})


def step_and_save(config):
    with Engine(config) as engine:
        loss = engine.train_step()["loss"]
        engine.save()
    return loss


def test_a_config_is_compared_by_what_it_means(tmp_path):
    step_and_save(config := tiny_config(tmp_path, [], "nemotron_h"))
    manifest = checkpoint_in(config.output_dir).manifest
    now = json.loads(json.dumps(manifest["identity"]))
    stored = manifest["identity"]["model"]["config"]
    older = {"linear_attention": "mamba", "full_attention": "attention"}
    stored["layers_block_type"] = [older.get(kind, kind) for kind in stored["layers_block_type"]]
    stored["text_config"], now["model"]["config"]["text_config"] = (
        {"dtype": "float32"},
        {"dtype": None},
    )
    assert changes_since(manifest, now) == {}
    stored["layer_norm_epsilon"] = 0.5
    assert list(changes_since(manifest, now)) == ["model.config.layer_norm_epsilon"]


def test_a_teachers_changed_config_is_refused(tmp_path):
    save_reference(tiny_config(tmp_path, [], "llama").model.config, teacher := tmp_path / "teacher")
    step_and_save(
        config := tiny_config(tmp_path, [], objective={"distill": {"teacher": str(teacher)}})
    )
    values = json.loads((teacher / "config.json").read_text())
    (teacher / "config.json").write_text(json.dumps(values | {"rms_norm_eps": 0.1}))
    with pytest.raises(LightronError, match=r"teacher_config\.rms_norm_eps: was"):
        step_and_save(config)


@pytest.mark.long
@pytest.mark.parametrize("rate", [0, 0.1])
def test_dpo_under_lora_resumes_without_its_base(tmp_path, rate):
    save_reference(tiny_config(tmp_path, [], "mixtral").model.config, tmp_path / "base")
    model = {"name": str(tmp_path / "base"), "config": {}, "router_bias_rate": rate}
    config = tiny_config(tmp_path, ["lora"], objective="dpo", model=model)
    expected = [step_and_save(config.changed(output_dir=tmp_path / "whole")) for _ in range(2)]
    first = step_and_save(config)
    shutil.rmtree(tmp_path / "base")
    assert [first, step_and_save(config)] == expected


def stream_with(folder, bad, **dataset):
    lines = [json.dumps({"input_ids": [n % 50, n // 50, 9], "id": "x" * 4000}) for n in range(400)]
    if bad:
        lines[350] = lines[350][:30]
    (folder / "d.jsonl").write_text("\n".join(lines) + "\n")
    dataset |= {"name": str(folder / "d.jsonl"), "streaming": True, "packing": "none"}
    training = {"global_batch_size": 50, "micro_batch_size": 50, "total_steps": 8}
    return tiny_config(folder, [], "llama", dataset=dataset, training=training)


@pytest.mark.long
def test_a_stream_goes_on_once_its_bad_record_is_mended(tmp_path):
    with pytest.raises(LightronError, match="The newest checkpoint is"):
        train(stream_with(tmp_path, True, shuffle=False))
    config = stream_with(tmp_path, False, shuffle=False)
    assert "taken to be mended" in console_of(until(config, 7))
    assert "mended" not in console_of(config)
    train(sound := config.changed(output_dir=tmp_path / "sound"))
    assert losses(config) == losses(sound)
    with (tmp_path / "d.jsonl").open("a") as file:
        file.write('{"input_ids": [1, 2]}\n')
    with pytest.raises(LightronError, match="holds a different run"):
        train(until(config, 9))


@pytest.mark.long
def test_a_mended_stream_that_is_shuffled_keeps_its_order_over_later_resumes(tmp_path):
    for seed in range(9):  # one whose first shard is sound
        config = stream_with(tmp_path, True).changed(training={"seed": seed})
        with pytest.raises(LightronError) as error:
            train(config)
        if "newest checkpoint" in str(error.value):
            break
    stream_with(tmp_path, False)
    shutil.copytree(config.output_dir, tmp_path / "whole")
    train(whole := until(config, 12).changed(output_dir=tmp_path / "whole"))
    train(until(config, 9))
    train(until(config, 12))
    assert losses(config) == losses(whole)


@pytest.mark.long_after_first
@pytest.mark.parametrize(("first", "then", "most"), [(8, 32, 40), (32, 8, 12)])
def test_a_stream_of_pairs_follows_a_phases_length_and_resumes(tmp_path, first, then, most):
    pairs = [{"prompt": [n], "chosen": [2], "rejected": [3]} for n in range(40)]
    long = {"prompt": [1, 2], "chosen": list(range(20)), "rejected": list(range(20, 40))}
    name = write_jsonl(tmp_path / "pairs.jsonl", [*pairs, long])
    config = tiny_config(
        tmp_path,
        [],
        "llama",
        objective={"dpo": {"variant": "simpo"}},
        dataset={"name": name, "streaming": True, "packing": "none", "shuffle": False},
        training={"seq_length": first, "global_batch_size": 14, "micro_batch_size": 14},
        phases=[{"start": 2, "training": {"seq_length": then}}],
    )
    for steps in (1, 2, 3):
        train(until(config, steps))
    assert [line["tokens"] for line in metrics(config)] == [28, 28, 26 + most]


@pytest.mark.parametrize("later", ["./a.jsonl", ["a.jsonl", "b.jsonl"], "."])
def test_a_phase_keeps_the_holdout_or_says_that_it_does_not(tmp_path, monkeypatch, later):
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "a.jsonl", [{"text": f"Boat {n}."} for n in range(8)])
    write_jsonl(tmp_path / "b.jsonl", [{"text": "Other."}])
    phases = [{"start": 2, "dataset": {"name": later}}]
    corpus = corpus_of(name="a.jsonl", evaluation={"holdout": 0.25}, phases=phases, rows=1)
    held_out = corpus.evaluation_row(0)["input_ids"].tolist()
    is_trained_on = held_out in [row["input_ids"] for row in first_rows(corpus, 20)]
    is_told = any("what eval.holdout holds out" in each for each in corpus.facts.warnings)
    assert is_trained_on == is_told == (later != "./a.jsonl")


@pytest.mark.long_after_first
@pytest.mark.parametrize("name", ["lr[3e-4]", "runs//a", "a*"])
def test_a_run_at_a_url_with_odd_characters_resumes(tmp_path, monkeypatch, name):
    with serving(Moto, tmp_path, monkeypatch):
        config = tiny_config(tmp_path, [], "llama", checkpoint={"keep": 1})
        for _ in range(2):
            step_and_save(config.changed(output_dir=f"s3://bucket/{name}"))
        found = CheckpointFolder(as_path(f"s3://bucket/{name}")).newest_first()
        assert [each.stated_step for each in found] == [2]


@pytest.mark.long_after_first
@pytest.mark.parametrize(
    ("change", "key"),
    [
        ("training.seed=1", "training.seed"),
        ("optimizer=muon", "optimizer"),
        ("plugins=[lora]", "plugins.lora"),
        ("dataset.packing=whole", "dataset.packing"),
        ("eval.holdout=0.1", "eval.holdout"),
        ("model.config.rms_norm_eps=0.1", "model.config.rms_norm_eps"),
    ],
)
def test_a_branch_refuses_what_train_would(tmp_path, change, key):
    step_and_save(config := tiny_config(tmp_path, [], "llama"))
    with pytest.raises(LightronError, match=f"could not go on[^$]*  {key}: was"):
        branch(config.output_dir, tmp_path / "branch", [change])
    assert not (tmp_path / "branch").exists()


def test_a_branch_that_decays_from_the_same_rate_is_not_warned_of_a_jump(tmp_path):
    train(config := tiny_config(tmp_path, [], "llama"))
    shutil.copy(config.dataset.name, moved := tmp_path / "moved.jsonl")
    changes = "training.total_steps=8", "training.lr_schedule=wsd", "training.decay_fraction=0.5"
    branch(config.output_dir, tmp_path / "branch", [*changes, f"dataset.name={moved}"])
    assert "moves the learning rate" not in console_of(load_config(tmp_path / "branch/config.yaml"))


class SplitsAndForgets(Plugin):
    options_model, needs_seams = AxisOptions, True

    @hookimpl
    def build_mesh(self, layout):
        layout.add_axis(self, "sequence", 2)

    @hookimpl
    def wrap_model(self, model):
        assert model.modules_of(Attention)


@pytest.mark.parametrize("other", ["recompute", "fsdp2", "tp", "compile", "cp-ulysses"])
def test_no_other_plugin_switches_the_audit_off(tmp_path, other):
    config = tiny_config(tmp_path, [f"{__file__}:SplitsAndForgets", other], "llama")
    with pytest.raises(LightronError, match=r"SplitsAndForgets.* mixes tokens"):
        check_stack(config, 2)


def test_a_branch_may_freeze_more_but_not_less(tmp_path):
    step_and_save(config := tiny_config(tmp_path, [], "llama", model={"frozen": ["layers.[01]"]}))
    assert branch(config.output_dir, tmp_path / "more", ["model.frozen=[layers]"]) == 1
    with pytest.raises(LightronError, match=r"layers\.1\..* has no optimizer state"):
        branch(config.output_dir, tmp_path / "less", ["model.frozen=[layers.0]"])


def test_a_branch_runs_no_code_that_its_checkpoint_names(tmp_path):
    (code := tmp_path / "deleted.py").write_text(
        "from lightron_core import Plugin\nclass Own(Plugin): ..."
    )
    step_and_save(config := tiny_config(tmp_path, [f"{code}:Own"], "llama"))
    code.unlink()
    assert branch(config.output_dir, tmp_path / "branch", ["model.frozen=[layers]"]) == 1


def test_a_mixture_that_an_earlier_release_stored_is_the_same_section(tmp_path):
    config = tiny_config(tmp_path, [], "llama")
    config = config.changed(dataset={"name": None, "mixture": [{"name": config.dataset.name}]})
    stored = config.model_dump(mode="json")
    del stored["dataset"]["mixture"][0]["ignored_columns"]
    checkpoint = SimpleNamespace(manifest={"config": stored})
    assert has_same_section(checkpoint, config, "dataset")
    stored["dataset"]["mixture"][0]["weight"] = 2
    assert not has_same_section(checkpoint, config, "dataset")
