"""The bundled objectives: against their formulas on transformers' logits, and under stacks."""

import math
import runpy
from itertools import product

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    ROOT,
    load_reference,
    metrics,
    quick_only,
    save_reference,
    stack,
    stored,
    write_config,
    write_jsonl,
)

from lightron_core import Engine, LightronError, export
from lightron_core.testing import assert_equal_to_one_process, check_objective, tiny_config, train
from lightron_plugins.commands.plan.machines import PRESETS
from lightron_plugins.commands.plan.planner import make_plan

IDS = [3, 1, 4, 1, 5, 9]
PAIR = {"prompt": [7, 8], "chosen": [1, 2, 3], "rejected": [4, 5]}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """A student, and a teacher of another family and depth."""
    folder = tmp_path_factory.mktemp("models")
    for family in ("llama", "qwen3_next"):
        save_reference(tiny_config(folder, [], family).model.config, folder / family)
    return folder / "llama", folder / "qwen3_next"


def choice(name, models):
    return {
        "next-token": {"next-token": {"weights": "weight", "z_loss": 0.01}},
        "dpo": {"dpo": {"beta": 0.5, "sft_weight": 0.1}},
        "distill": {"distill": {"teacher": str(models[1]), "temperature": 2, "hard_weight": 0.3}},
        "policy-gradient": {"policy-gradient": {"kl_weight": 0.1}},
        "kto": {"kto": {"beta": 0.5, "undesirable_weight": 2, "reference_point": 0.1}},
    }[name]


NAMES = ["next-token", "dpo", "distill", "policy-gradient", "kto"]


def logits_of(model, ids):
    return model(torch.tensor([ids])).logits[0, :-1]


def logprobs_of(model, ids):
    return -F.cross_entropy(logits_of(model, ids), torch.tensor(ids[1:]), reduction="none")


def after_one_update(folder, models, objective, example):
    """The figures of a second step, and transformers' module with the weights that gave them."""
    config = tiny_config(
        folder, [], model={"name": str(models[0]), "config": {}}, objective=objective
    )
    with Engine(config) as engine:
        engine.forward_backward([example])
        engine.update()
        engine.save()
        figures = engine.forward_backward([example])
        figures |= engine.update()
    return figures, load_reference(export(folder / "run/checkpoints/step-1", folder / "out"))


def assert_agrees(figures, model, loss, auxiliary=0.0):
    (loss + auxiliary).backward()
    norm = torch.nn.utils.get_total_norm([each.grad for each in model.parameters()])
    assert figures["loss"] == pytest.approx(loss.item(), rel=1e-3, abs=1e-5)
    assert figures["grad_norm"] == pytest.approx(norm.item(), rel=1e-3)


@pytest.mark.parametrize("weight", [-0.5, [9, 1, 0, 2, -1, 3]])
def test_weights_and_z_loss(tmp_path, models, weight):
    example = {"input_ids": IDS, "weight": weight}
    figures, model = after_one_update(tmp_path, models, choice("next-token", models), example)
    scales = torch.tensor(weight[1:] if isinstance(weight, list) else weight)
    z = 0.01 * logits_of(model, IDS).logsumexp(-1).square().mean()
    assert_agrees(figures, model, -(scales * logprobs_of(model, IDS)).mean(), z)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"label_smoothing": 0.2, "sft_weight": 0.3},
        {"variant": "ipo"},
        {"variant": "simpo", "margin": 0.4},
    ],
)
def test_dpo_and_its_variants(tmp_path, models, options):
    figures, model = after_one_update(tmp_path, models, {"dpo": {"beta": 0.1, **options}}, PAIR)
    variant, start = options.get("variant"), load_reference(models[0])

    def gain(side):
        own, began = (logprobs_of(each, PAIR["prompt"] + PAIR[side])[1:] for each in (model, start))
        own = own if variant == "simpo" else own - began
        return own.mean() if variant else own.sum()

    lead, smoothing = gain("chosen") - gain("rejected"), options.get("label_smoothing", 0)
    odds = 0.1 * lead - options.get("margin", 0)
    loss = -(1 - smoothing) * F.logsigmoid(odds) - smoothing * F.logsigmoid(-odds)
    sft = -options.get("sft_weight", 0) * logprobs_of(model, [7, 8, 1, 2, 3])[1:].mean()
    assert_agrees(figures, model, (lead - 5) ** 2 if variant == "ipo" else loss, sft)
    assert figures["reward_margin"] == pytest.approx(0.1 * lead.item(), abs=1e-4)
    assert figures["reward_accuracy"] == (lead > 0)


@pytest.mark.parametrize("divergence", ["forward", "reverse"])
def test_distillation(tmp_path, models, divergence):
    objective = {"distill": choice("distill", models)["distill"] | {"divergence": divergence}}
    figures, model = after_one_update(tmp_path, models, objective, {"input_ids": IDS})
    student = (logits_of(model, IDS) / 2).log_softmax(-1)
    teacher = (logits_of(load_reference(models[1]), IDS) / 2).log_softmax(-1)
    p, q = (teacher, student) if divergence == "forward" else (student, teacher)
    kl = (p.exp() * (p - q)).sum(-1).mean()
    assert_agrees(figures, model, 0.7 * 4 * kl - 0.3 * logprobs_of(model, IDS).mean())


@pytest.mark.parametrize("old", [None, [0, -3, -4, -5, -6, -7]])
def test_the_clipped_surrogate(tmp_path, models, old):
    example = {"input_ids": IDS, "advantage": [0, 1, -1, 2, -2, 1]} | (
        {"old_logprobs": old} if old else {}
    )
    figures, model = after_one_update(tmp_path, models, choice("policy-gradient", models), example)
    own, advantage = logprobs_of(model, IDS), torch.tensor(example["advantage"][1:])
    ratio = (own - (torch.tensor(old[1:]) if old else own.detach())).exp()
    gap = logprobs_of(load_reference(models[0]), IDS) - own
    loss = -torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean()
    assert_agrees(figures, model, loss, 0.1 * (gap.exp() - gap - 1).mean())
    gains_nothing = torch.where(advantage > 0, ratio > 1.2, ratio < 0.8)
    assert figures["clipped_share"] == pytest.approx(gains_nothing.double().mean().item())
    assert gains_nothing.any() == bool(old)


@pytest.mark.parametrize("variant", ["ppo", "gspo", "cispo"])
@pytest.mark.parametrize("advantage", [1, -1])
def test_variants_of_the_surrogate_at_a_temperature(tmp_path, models, variant, advantage):
    old = [0, -3, -4, -5, -6, -7]
    options = {"variant": variant, "clip": 0.1, "clip_high": 0.5, "temperature": 0.7}
    example = {"input_ids": IDS, "advantage": advantage, "old_logprobs": old}
    figures, model = after_one_update(tmp_path, models, {"policy-gradient": options}, example)
    own = -F.cross_entropy(logits_of(model, IDS) / 0.7, torch.tensor(IDS[1:]), reduction="none")
    log_ratio = own - torch.tensor(old[1:])
    ratio = (log_ratio.mean() if variant == "gspo" else log_ratio).exp()
    gains = torch.minimum(ratio * advantage, ratio.clamp(0.9, 1.5) * advantage)
    if variant == "cispo":
        gains = ratio.detach().clamp(max=1.5) * advantage * own
    assert_agrees(figures, model, -gains.mean())
    assert figures["logprob_gap"] == pytest.approx(log_ratio.abs().mean().item(), rel=1e-3)


@pytest.mark.parametrize("label", [True, False])
def test_kto(tmp_path, models, label):
    example = {"input_ids": IDS, "labels": [-100, -100, *IDS[2:]], "label": label}
    figures, model = after_one_update(tmp_path, models, choice("kto", models), example)
    gain = (logprobs_of(model, IDS) - logprobs_of(load_reference(models[0]), IDS))[1:].sum()
    reward = 0.5 * (gain - 0.1)
    assert_agrees(figures, model, 1 - reward.sigmoid() if label else 2 * reward.sigmoid())
    assert figures["reward_accuracy"] == 1


STACKS = [
    "tp: {size: 2, sequence_parallel: true}, cp-ring 2, ep 2",
    "lora, recompute, pp: {size: 2, schedule: zero-bubble}, fsdp2 2",
]


@pytest.mark.long_after_first
@pytest.mark.parametrize(("name", "text"), quick_only(product(NAMES, STACKS), 0, 2, 4, 7, 8))
def test_it_equals_one_process(tmp_path, models, name, text):
    assert_equal_to_one_process(tiny_config(tmp_path, stack(text), objective=choice(name, models)))


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_it_conforms_with_every_bundled_plugin_and_schedule(models, name):
    refusal = f"plugins[0] mtp: the loss of {name} is no mean over targets."
    assert check_objective(choice(name, models)) == ([refusal] if name in ("dpo", "kto") else [])
    schedules = [
        {"pp": {"size": 2, "schedule": s}} for s in ("gpipe", "interleaved", "zero-bubble")
    ]
    assert check_objective(choice(name, models), schedules) == []


def test_a_resume_elsewhere_has_the_same_reference(tmp_path):
    config = tiny_config(
        tmp_path, stack("tp 2"), objective="dpo", eval={"holdout": 0.2, "interval": 2}
    )
    unbroken = config.changed(plugins=[], output_dir=tmp_path / "unbroken")
    for each in (
        unbroken,
        config.changed(training={"total_steps": 2}),
        config.changed(plugins=stack("pp 2")),
    ):
        train(each)
    torch.testing.assert_close(
        stored(config.output_dir), stored(unbroken.output_dir), rtol=0, atol=1e-10
    )
    assert metrics(config)[0]["loss"] == pytest.approx(math.log(2))
    margins = [
        [x["eval_reward_margin"] for x in metrics(c, "eval_loss")] for c in (config, unbroken)
    ]
    assert margins[0] == pytest.approx(margins[1]) and margins[0][-1] != 0


def test_with_parameters_trained_in_full_the_reference_is_a_copy(tmp_path):
    train(config := tiny_config(tmp_path, [{"lora": {"full": ["norm"]}}], objective="dpo"))
    tensors = stored(config.output_dir)
    assert tensors["reference/model.norm.weight"].eq(1).all()
    assert not tensors["weights/model.norm.weight"].eq(1).any()


@pytest.mark.slow
def test_plan_counts_a_reference_unless_it_is_the_base_of_adapters(tmp_path):
    def weights(plugins, objective):
        plan = make_plan(tiny_config(tmp_path, plugins, objective=objective), 1, PRESETS["h100"])
        return plan["stages"][0]["memory"]["weights"]

    assert weights([], "dpo") == 2 * weights([], "next-token")
    assert weights(["lora"], "dpo") == weights(["lora"], "next-token")


def test_a_teacher_with_another_vocabulary_is_refused(tmp_path, models):
    config = tiny_config(
        tmp_path, [], objective=choice("distill", models), model_config={"vocab_size": 60}
    )
    with pytest.raises(LightronError, match="qwen3_next has a vocabulary of 53 tokens"):
        train(config)


@pytest.mark.parametrize(
    ("objective", "record", "advice"),
    [
        ("next-token", PAIR, "dpo"),
        ("dpo", {"input_ids": IDS}, "next-token"),
        ("policy-gradient", {"input_ids": IDS}, "advantage"),
        ("kto", {"input_ids": IDS, "label": 4}, "must be true or false"),
    ],
)
def test_data_of_another_form_is_explained(tmp_path, objective, record, advice):
    data = {"name": write_jsonl(tmp_path / "data.jsonl", [record])}
    with pytest.raises(LightronError, match=rf"data\.jsonl.*{advice}"):
        train(tiny_config(tmp_path, [], objective=objective, dataset=data))


def turn(role, text):
    return {"role": role, "content": text}


def said(role, text):
    return {"from": role, "value": text}


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "Sky?", "chosen": "Blue.", "rejected": "Green."},
        {
            "prompt": [turn("user", "Sky?")],
            "chosen": [turn("assistant", "Blue.")],
            "rejected": [turn("assistant", "Green.")],
        },
        {
            side: [turn("user", "Sky?"), turn("assistant", text)]
            for side, text in (("chosen", "Blue."), ("rejected", "Green."))
        },
        {"instruction": "Sky?", "input": "", "chosen": "Blue.", "rejected": "Green."},
        {
            "conversations": [said("human", "Sky?")],
            "chosen": said("gpt", "Blue."),
            "rejected": said("gpt", "Green."),
        },
    ],
)
def test_the_usual_preference_files_are_learned_alike(tmp_path, lightron, hub_model, record):
    model = {"name": str(hub_model("HuggingFaceTB/SmolLM2-135M-Instruct")), "config": {}}
    data = {"name": write_jsonl(tmp_path / "pairs.jsonl", [record])}
    config = tiny_config(
        tmp_path, [], objective="dpo", model=model, dataset=data, training={"seq_length": 128}
    )
    shown = lightron("prepare", write_config(config, tmp_path / "run.yaml"))
    chosen, rejected = shown.partition("chosen: ")[2].split("rejected: ")
    assert "«Blue.<|im_end|>»" in chosen and "«Green.<|im_end|>»" in rejected


@pytest.mark.slow
def test_dpo_has_trls_first_losses(hub_model):
    hub_model("HuggingFaceTB/SmolLM2-135M-Instruct", weights=True)
    race = runpy.run_path(str(ROOT / "benchmarks/preferences.py"))["race"]
    ours, theirs = race(steps=3)
    assert ours["losses"] == pytest.approx(theirs["losses"], rel=1e-3)
    assert abs(ours["losses"][-1] - math.log(2)) > 0.01
