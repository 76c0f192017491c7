"""The objective `reward-model`, against transformers' sequence classifiers."""

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from helpers import quick_only, save_reference, stack, stored

from lightron_core import Engine, LightronError, export
from lightron_core.testing import assert_equal_to_one_process, check_objective, tiny_config, train

PAIRS = [
    {"prompt": [7, 8, 9, 10, 11, 12], "chosen": [1, 2, 3], "rejected": [4]},
    {"chosen": [5, 6], "rejected": [5, 9, 9, 1]},
]


def classifier(folder):
    model, report = transformers.AutoModelForSequenceClassification.from_pretrained(
        folder, dtype=torch.float32, experts_implementation="eager", output_loading_info=True
    )
    assert not any(report.values()) and model.config.num_labels == 1, report
    return model


def loss_of(model):
    def score(pair, side):
        return model(torch.tensor([pair.get("prompt", []) + pair[side]])).logits[0, 0]

    margins = [score(pair, "chosen") - score(pair, "rejected") for pair in PAIRS]
    return -F.logsigmoid(torch.stack(margins)).mean()


def config_from(name, folder, text=""):
    model = {"name": str(name), "config": {}}
    return tiny_config(folder, stack(text), objective="reward-model", model=model)


@pytest.fixture
def causal(tmp_path):
    values = tiny_config(tmp_path, [], "qwen3").model.config | {"tie_word_embeddings": False}
    save_reference(values, tmp_path / "start")
    return tmp_path / "start"


def test_it_begins_on_a_causal_model_and_goes_on_from_its_export_or_its_run(tmp_path, causal):
    train(config := config_from(causal, tmp_path, "tp 2"))
    model = classifier(export(config.output_dir, tmp_path / "out", "float32"))
    (loss := loss_of(model)).backward()
    norm = torch.nn.utils.get_total_norm([each.grad for each in model.parameters()])
    for name in (tmp_path / "out", config.output_dir):
        with Engine(config_from(name, tmp_path / "next")) as engine:
            found = engine.forward_backward(PAIRS) | engine.update()
        assert (found["loss"], found["grad_norm"]) == pytest.approx(
            (loss.item(), norm.item()), rel=1e-4
        )


def test_with_lora_the_new_head_is_trained_and_peft_reads_it(tmp_path, causal):
    config = config_from(causal, tmp_path, "lora, fsdp2 2")
    train(config.changed(training={"total_steps": 1}))
    first = stored(config.output_dir)["weights/lm_head.scores"]
    train(config)
    assert not torch.equal(first, stored(config.output_dir)["weights/lm_head.scores"])
    merged = classifier(export(config.output_dir, tmp_path / "merged", "float32"))
    adapter = export(config.output_dir, tmp_path / "adapter", adapter=True)
    adapted = peft.AutoPeftModelForSequenceClassification.from_pretrained(adapter, num_labels=1)
    assert loss_of(adapted).item() == pytest.approx(loss_of(merged).item(), rel=1e-4)


STACKS = [
    ("qwen3_moe", "tp: {size: 2, sequence_parallel: true}, cp-ring 2"),
    ("qwen3_next", "pp 2, cp-ulysses 2"),
]


@pytest.mark.parametrize(("family", "text"), quick_only(STACKS, 0))
def test_it_equals_one_process(tmp_path, family, text):
    objective = {"reward-model": {"centring_weight": 0.1}}
    assert_equal_to_one_process(tiny_config(tmp_path, stack(text), family, objective=objective))


@pytest.mark.slow
def test_it_conforms():
    [refusal] = check_objective("reward-model")
    assert "mtp: the loss of reward-model is no mean over targets" in refusal


def test_a_classifier_predicts_no_tokens(lightron, tmp_path):
    train(config := tiny_config(tmp_path, [], "llama", objective="reward-model"))
    with Engine(config) as engine, pytest.raises(LightronError, match="predicts no tokens"):
        engine.sample([{"input_ids": [1]}])
    with pytest.raises(LightronError, match="the model writes no text"):
        train(config.changed(logging={"sample": "a"}))
    assert "writes none" in lightron("generate", config.output_dir, "a", status=2)
    model = {"name": str(export(config.output_dir, tmp_path / "out")), "config": {}}
    with pytest.raises(LightronError, match="score"):
        train(tiny_config(tmp_path / "next", [], model=model))
