import json

import pytest
import yaml
from helpers import check_stack

from lightron_core import LightronError, load_config
from lightron_core.config.training import TrainingOptions
from lightron_core.engine.rates import learning_rate

CLEAN = """\
plugins:
  - tp: {size: 2}
  - ddp
model:
  config: {model_type: llama, rms_norm_eps: 1e-5}
dataset:
  name: no
training:
  learning_rate: 3e-4
  seed: 010
"""


def load(folder, content, *overrides):
    (path := folder / "run.yaml").write_bytes(
        content.encode() if isinstance(content, str) else content
    )
    return load_config(path, overrides)


def test_numbers_and_words_are_what_they_look_like(tmp_path):
    config = load(tmp_path, CLEAN)
    assert (config.training.learning_rate, config.training.seed) == (3e-4, 10)
    assert (config.dataset.name, config.model.config["rms_norm_eps"]) == ("no", 1e-5)


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("utf-16-be"),
        CLEAN.replace("\n", " \t\r\n\r\n").encode(),
        "---\n" + CLEAN + "checkpoint:\n  # keep: 1\n",
        CLEAN.replace("learning_rate: 3e-4", "<<: {learning_rate: 3e-4, seed: 1}"),
    ],
)
def test_a_file_as_people_save_it(tmp_path, saved):
    assert load(tmp_path, saved) == load(tmp_path, CLEAN)


def test_json_with_tabs_and_the_resolved_config_read_back(tmp_path):
    config = load(tmp_path, CLEAN)
    assert load(tmp_path, json.dumps(config.model_dump(mode="json"), indent="\t")) == config
    assert load(tmp_path, yaml.safe_dump(config.model_dump(mode="json"))) == config


def test_overrides(tmp_path):
    overrides = (
        "plugins.ddp.size=3",
        "plugins.0.tp.size=4",
        "eval.holdout=1e-1",
        "training.betas=[0, 0.5]",
    )
    config = load(tmp_path, CLEAN, *overrides)
    assert [choice.options for choice in config.plugins] == [{"size": 4}, {"size": 3}]
    assert (config.eval.holdout, config.training.betas) == (0.1, (0, 0.5))
    assert [choice.name for choice in load(tmp_path, CLEAN, "plugins=[fsdp2]").plugins] == ["fsdp2"]


BOMB = "a: &a [1,1,1,1,1,1,1,1]\n" + "".join(
    f"{new}: &{new} [{f'*{old},' * 8}]\n"
    for old, new in zip("abcdefghij", "bcdefghijk", strict=True)
)


@pytest.mark.parametrize(
    ("text", "overrides", "message"),
    [
        (CLEAN + "  total_step: 3", [], r"run.yaml:11: training.total_step: .* 'total_steps'\?"),
        (CLEAN + "  seed: 3", [], "run.yaml:11: duplicate key training.seed, first on line 10"),
        (
            CLEAN.replace("{size: 2}", "{size: 2, size: 3}"),
            [],
            r"duplicate key plugins\[0\].tp.size",
        ),
        (CLEAN + "seq_length: 3", [], r"Did you mean 'training.seq_length'\?"),
        (CLEAN + "  betas: [1, 2", [], "run.yaml:11: expected ',' or ']'"),
        (CLEAN + "\tseq_length: 3", [], "run.yaml:11: found a tab"),
        (CLEAN + "  eps: !!python/name:os.system x", [], "tags such as"),
        (CLEAN, ["training.precision=fp33"], r"command line: training.precision: .* 'fp32'\?"),
        (CLEAN, ["training.seq_length=true"], "true and false mean nothing"),
        (CLEAN, ["training.seq_length=0"], "greater than 0"),
        (CLEAN, ["training.seed"], "An override looks like"),
        (CLEAN, ["training.decay_fraction=0.5"], "needs `lr_schedule: wsd`"),
        (CLEAN, ["dataset.overlong=drop"], "`overlong` needs"),
        (CLEAN, ["plugins=[{tp: null, size: 2}]"], "one plugin an item"),
        ("", [], "found nothing"),
        (CLEAN.replace("model:", "model:\xa0"), [], "run.yaml:4: found a no-break space"),
        (CLEAN.encode() + b"# caf\xe9", [], "run.yaml:11: this is not UTF-8"),
        ("a: " + "[" * 5000, [], "limit of 32 levels"),
        ("a: &a [*a]", [], "limit of 32 levels"),
        (BOMB, [], "limit of 20,000 values"),
        ("#" * 300_000, [], "limit of 256 KiB"),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_mistakes_are_named(tmp_path, text, overrides, message):
    with pytest.raises(LightronError, match=message):
        load(tmp_path, text, *overrides)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"lr_schedule": "constant"}, [0.5, 1, 1, 1, 1, 1]),
        ({"lr_schedule": "linear"}, [0.5, 1, 1, 0.75, 0.5, 0.25]),
        ({"lr_schedule": "cosine", "final_lr_ratio": 0.2}, [0.5, 1, 1, 0.8828, 0.6, 0.3172]),
        ({"lr_schedule": "wsd", "decay_fraction": 0.34}, [0.5, 1, 1, 1, 1, 0.5]),
    ],
)
def test_learning_rates(options, expected):
    training = TrainingOptions(learning_rate=1, warmup_steps=2, total_steps=6, **options)
    assert [learning_rate(training, step) for step in range(1, 7)] == pytest.approx(
        expected, abs=1e-4
    )


ORIGINAL = {
    "distributed": {"tp_size": 2, "dp_size": 4, "pp_size": 1, "cp_size": 1, "ep_size": 2},
    "model": {"name": "gpt2", "moe_num_experts": 4, "moe_topk": 3, "moe_layer_freq": 2},
    "dataset": {"name": "roneneldan/TinyStories", "split": "train[:9%]", "num_workers": 2},
    "training": {
        "micro_batch_size": 3,
        "gradient_accumulation_steps": 5,
        "seq_length": 64,
        "learning_rate": 3e-4,
        "weight_decay": 0.05,
        "total_steps": 9,
        "log_interval": 2,
        "max_samples": 100,
        "seed": 7,
    },
}


def test_a_config_of_the_original_lightron(tmp_path, hub_model, monkeypatch, capsys):
    hub_model("openai-community/gpt2")
    monkeypatch.setenv("DP_SIZE", "2")
    config = load(tmp_path, json.dumps(ORIGINAL))
    assert load(tmp_path, capsys.readouterr().out) == config
    assert config.model_dump()["plugins"] == [{name: {"size": 2}} for name in ("tp", "ep", "fsdp2")]
    assert (config.training.global_batch_size, config.training.lr_schedule) == (30, "constant")
    assert (config.dataset.max_samples, config.model.pretrained) == (100, False)
    spec = check_stack(config, 4).model.spec
    assert (spec.vocab, spec.hidden, spec.heads) == (50257, 768, 12)
    assert spec.sparse_layers == (1, 3, 5, 7, 9, 11)
    assert (spec.experts, spec.top_k) == (4, 3)
    assert (config.dataset.split, config.dataset.num_workers) == ("train[:9%]", 2)
    kept = ORIGINAL["training"].keys() - {"gradient_accumulation_steps", "max_samples"}
    assert config.training.model_dump(include=kept) == {k: ORIGINAL["training"][k] for k in kept}
    for name in ("PP_SIZE", "CP_SIZE"):
        monkeypatch.setenv(name, "3")
    plugins = load(tmp_path, json.dumps(ORIGINAL)).model_dump()["plugins"]
    assert [plugins[1], plugins[3]] == [{"cp-ulysses": {"size": 3}}, {"pp": {"size": 3}}]
    monkeypatch.setenv("TP_SIZE", "two")
    with pytest.raises(LightronError, match="environment variable TP_SIZE"):
        load(tmp_path, json.dumps(ORIGINAL))
