"""The model's own sampler: against the trainer, against transformers, and under stacks."""

import random

import numpy as np
import pytest
import torch
from helpers import OWN_FAMILIES, quick_only, save_reference, stack
from small_models import values_of

from lightron_core import Engine, LightronError
from lightron_core.api.sampling import SAMPLERS, Query, SamplingOptions
from lightron_core.api.tools import PluginChoice, default_ranks, target_logprobs
from lightron_core.testing import check_sampler, make_trainer, run_ranks, tiny_config
from lightron_plugins.samplers.drawing import draw

PROMPTS = [{"input_ids": [(5 * n + i * i) % 53 for i in range(n)]} for n in (1, 9, 4, 2, 7)]
HOW = {"max_new_tokens": 11, "temperature": 0.9, "n": 3, "stop": [3, 17, 40], "seed": 5}


def examples_of(prompts, groups):
    return [
        {"input_ids": ids + answer.ids, "labels": [-100] * len(ids) + answer.ids}
        for ids, group in zip((each["input_ids"] for each in prompts), groups, strict=True)
        for answer in group
    ]


def first_inputs(example, count):
    ids, labels = (np.array(example[key][: count + 1]) for key in ("input_ids", "labels"))
    return {"input_ids": ids[:-1], "targets": labels[1:], "positions": np.arange(len(ids) - 1)}


def sampled_after_an_update(world, config):
    """The answers, and the log-probabilities that the trainer gives them."""
    with Engine(config, world) as engine:
        engine.forward_backward(examples_of(PROMPTS, engine.sample(PROMPTS, 2)))
        engine.update()
        groups = engine.sample(PROMPTS, **HOW)
        examples = examples_of(PROMPTS, groups)
        own = engine.logprobs(examples, temperature=HOW["temperature"])
        # What was drawn before LongRoPE's switch is scored in a document that ends there.
        for border in getattr(engine.trainer.model, "length_borders", ()):
            rows = [first_inputs(example, border) for example in examples]
            early = target_logprobs(engine.trainer, world, rows, HOW["temperature"])
            own = [torch.cat([a, b[len(a) :]]) for a, b in zip(early, own, strict=True)]
    return [answer for group in groups for answer in group], [each.tolist() for each in own]


def assert_same(found, expected):
    assert [(a.ids, a.finish) for a in found] == [(a.ids, a.finish) for a in expected]
    for answer, other in zip(found, expected, strict=True):
        assert answer.logprobs == pytest.approx(other.logprobs, abs=1e-8)
        assert answer.entropies == pytest.approx(other.entropies, abs=1e-8)


def checked_answers(config):
    """Every rank must have the same ones, with the trainer's log-probabilities."""
    (answers, own), *others = run_ranks(sampled_after_an_update, default_ranks(config), config)
    for answer, logprobs in zip(answers, own, strict=True):
        assert answer.logprobs == pytest.approx(logprobs, abs=1e-8)
    assert all(theirs == answers for theirs, _ in others)
    return answers


FAMILIES = sorted(OWN_FAMILIES)
QUICK_FAMILIES = "gpt_oss", "deepseek_v3", "qwen3_next", "nemotron_h", "gemma4_text", "llama"


@pytest.mark.long
@pytest.mark.parametrize("family", quick_only(FAMILIES, *map(FAMILIES.index, QUICK_FAMILIES)))
def test_each_family_goes_on_from_its_states(tmp_path, family):
    config = tiny_config(tmp_path, [], family)
    split = config.changed(plugins=stack("tp 2, cp-ring 2" if family in QUICK_FAMILIES else "tp 2"))
    assert_same(checked_answers(split), checked_answers(config))


STACKS = [
    ("", "tp: {size: 3, sequence_parallel: true}, pp 2"),
    ("lora", "ep 2, fsdp2 2, recompute"),
    ("", "cp-ulysses 2, ep 4, ddp 2"),
    ("", "pp: {size: 2, schedule: zero-bubble-v}, fsdp2 3"),
    ("", "pp: {size: 2, schedule: interleaved}, cp-ring 3, shm"),
    ("", "fsdp2 7"),  # more replicas than prompts
    ("lora", "tp: {size: 2, broadcast_batch: true}, ddp 2, transports:NcclRules"),
]


@pytest.mark.long_after_first
@pytest.mark.parametrize(("changes", "text"), quick_only(STACKS, 0, 1))
def test_a_stack_samples_what_one_process_does(tmp_path, changes, text):
    alone = tiny_config(tmp_path, stack(changes), model_config={"num_hidden_layers": 4})
    answers = checked_answers(alone)
    assert_same(checked_answers(alone.changed(plugins=stack(changes) + stack(text))), answers)
    assert {answer.finish for answer in answers} == {"stop", "length"}
    assert len({tuple(answer.ids) for answer in answers}) > 2 * len(PROMPTS)


def answers_within(world, config, queries, slots):
    trainer, options = make_trainer(world, config), SamplingOptions(top_p=0.9)

    def sampler_with(memory):
        sampler = SAMPLERS.make(PluginChoice.model_validate({"model": {"memory": memory}}), "here")
        sampler.set_up(trainer, world)
        return sampler

    length = max(len(query.ids) + query.max_new_tokens for query in queries)
    size = sampler_with(None).reserved_bytes(1, length)
    samplers = map(sampler_with, (None, int(slots * size)))
    return [[a for group in each.start(queries, options)() for a in group] for each in samplers]


@pytest.mark.long_after_first
@pytest.mark.parametrize("seed", quick_only(range(12), 0, 1, 2))
def test_the_memory_budget_changes_no_answer(tmp_path, seed):
    rng = random.Random(seed)
    queries = [
        Query(
            [rng.randrange(53) for _ in range(rng.choice([1, 3, 30]))],
            [rng.getrandbits(63) for _ in range(rng.choice([1, 2, 7]))],
            rng.choice([1, 2, 12]),
            frozenset(rng.sample(range(53), rng.choice([0, 10, 53]))),
        )
        for _ in range(6)
    ]
    config = tiny_config(tmp_path, [], QUICK_FAMILIES[seed % len(QUICK_FAMILIES)])
    assert_same(*run_ranks(answers_within, 1, config, queries, rng.choice([1, 3, 9]))[0])


def test_a_budget_below_one_answer_is_refused(tmp_path):
    with pytest.raises(LightronError, match=r"the state of one answer needs .* `memory` is"):
        queries = [Query([1], [0], 4, frozenset())]
        run_ranks(answers_within, 1, tiny_config(tmp_path, []), queries, 0.5)


def greedy(world, config):
    with Engine(config, world) as engine:
        return [group[0].ids for group in engine.sample(PROMPTS, 14, temperature=0)]


LONG_ROPE = {
    "model_type": "phi3",
    "pad_token_id": 0,
    "original_max_position_embeddings": 8,
    "hidden_size": 32,
    "rope_scaling": {"type": "longrope", "short_factor": [1.0] * 4, "long_factor": [3.0] * 4},
}
NAMED = [("mistral", ""), ("gpt2", "fsdp2 2"), ("gpt2", "ddp 2"), ("gemma2", "lora")]


@pytest.mark.long_after_first
@pytest.mark.parametrize(("name", "text"), quick_only(NAMED, 0, 1))
def test_greedy_answers_are_those_of_transformers(tmp_path, name, text):
    reference = save_reference(values_of(name) | {"eos_token_id": 7}, tmp_path / "start").eval()
    config = tiny_config(
        tmp_path, stack(text), model={"name": str(tmp_path / "start"), "config": {}}
    )
    expected = [
        reference.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=14)
        for ids in (torch.tensor([each["input_ids"]]) for each in PROMPTS)
    ]
    found = run_ranks(greedy, default_ranks(config), config)[0]
    assert [p["input_ids"] + ids for p, ids in zip(PROMPTS, found, strict=True)] == [
        each[0].tolist() for each in expected
    ]


def test_a_model_of_transformers_draws_the_same_on_any_layout(tmp_path):
    alone = tiny_config(tmp_path, [], model={"config": values_of("gpt2")})
    assert_same(checked_answers(alone.changed(plugins=stack("ddp 2"))), checked_answers(alone))


def test_an_answer_that_outgrows_longropes_switch_is_read_again(tmp_path):
    values = values_of("mistral") | LONG_ROPE
    reference = save_reference(values | {"eos_token_id": None}, tmp_path / "start")
    config = tiny_config(tmp_path, [], model={"name": str(tmp_path / "start"), "config": {}})
    with Engine(config) as engine:
        [[answer]] = engine.sample([{"input_ids": (ids := [4, 9, 2])}], 10)
    for token, logprob in zip(answer.ids, answer.logprobs, strict=True):
        expected = reference(torch.tensor([ids])).logits[0, -1].log_softmax(0)[token]
        assert logprob == pytest.approx(expected.item(), abs=1e-4)
        ids = [*ids, token]


@pytest.mark.parametrize(
    ("how", "kept"),
    [({}, 600), ({"top_k": 3}, 3), ({"top_p": 0.5}, None), ({"top_k": 10**6, "top_p": 1e-9}, 1)],
)
def test_draws_follow_the_distribution(how, kept):
    count, logits = 20_000, 2 * torch.randn(1, 600, generator=torch.Generator().manual_seed(0))
    options = SamplingOptions(temperature=0.7, **how)
    seeds, positions = [n // 100 for n in range(count)], [n % 100 for n in range(count)]
    tokens, logprobs, entropies = draw(logits, [0] * count, seeds, positions, options).unbind(1)
    whole = torch.distributions.Categorical(logits=logits[0].double() / 0.7)
    torch.testing.assert_close(logprobs, whole.log_prob(tokens), atol=1e-5, rtol=0)
    assert entropies[0] == pytest.approx(whole.entropy().item(), abs=1e-5)
    odds, order = whole.probs.sort(descending=True)
    kept = kept or int((odds.cumsum(0) < 0.5).sum()) + 1
    counts = tokens.long().bincount(minlength=600)[order[:kept]]
    expected = count * odds[:kept] / odds[:kept].sum()
    assert counts.sum() == count
    assert ((counts - expected).abs() <= 4.5 * expected.sqrt() + 2).all()


@pytest.mark.parametrize(
    ("prompts", "how", "message"),
    [
        ([{"input_ids": []}], {}, r"prompts\[0\].*empty"),
        ([{"input_ids": [1]}, {"input_ids": [53]}], {}, r"prompts\[1\].*53 is outside"),
        ([{"problem": "?"}], {}, "a prompt needs `prompt`"),
        (PROMPTS, {"n": 0}, "n: found 0"),
        (PROMPTS, {"temperature": -1}, "temperature"),
        (PROMPTS, {"top_p": 0}, "top_p"),
        (PROMPTS, {"stop": [53]}, "53 is not one token"),
    ],
)
def test_mistakes_are_named_and_the_engine_goes_on(tmp_path, prompts, how, message):
    with Engine(tiny_config(tmp_path, [], "llama")) as engine:
        with pytest.raises(LightronError, match=message):
            engine.sample(prompts, **how)
        assert engine.sample([]) == [] and len(engine.sample(PROMPTS, 1)) == len(PROMPTS)


def test_sampling_between_passes_leaves_the_gradients_alone(tmp_path):
    def norm(world, samples):
        with Engine(tiny_config(tmp_path, []), world) as engine:
            for _ in range(2):
                engine.forward_backward(PROMPTS[1:])
                engine.sample(PROMPTS * samples, 3)
            return engine.update()["grad_norm"]

    assert norm(None, 1) == norm(None, 0)


def test_the_kit_passes_it():
    check_sampler("model")
