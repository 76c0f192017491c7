"""`lightron generate`, and what a run's export knows of its chat template."""

import pytest
from helpers import GPT2, write_jsonl

from lightron_core import LightronError
from lightron_core.loading.tokenizer import Tokenizer
from lightron_core.testing import tiny_config, train

TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<eot>{% endfor %}"
    "{{ 'a:' if add_generation_prompt }}"
)


def taught_to_say_yes(folder, own_template, chat_template):
    tokenizer = Tokenizer(None).full
    tokenizer.add_special_tokens({"additional_special_tokens": ["<eot>"]})
    tokenizer.chat_template = own_template
    tokenizer.save_pretrained(folder / "tokenizer")
    data = write_jsonl(folder / "chat.jsonl", [{"prompt": "?", "completion": "yes"}])
    config = tiny_config(
        folder,
        [],
        "llama",
        model_config={"vocab_size": 258, "num_hidden_layers": 1},
        model={"tokenizer": str(folder / "tokenizer")},
        dataset={"name": data, "chat_template": chat_template},
        training={"total_steps": 60, "global_batch_size": 1, "eps": 1e-8},
    )
    train(config)
    return config.output_dir


def test_a_base_model_stops_at_the_end_of_the_turn_it_has_learned(lightron, tmp_path):
    (tmp_path / "chat.jinja").write_text(TEMPLATE)
    run = taught_to_say_yes(tmp_path, None, str(tmp_path / "chat.jinja"))
    assert lightron("generate", run, "?") == lightron("generate", run, "?", "--chat") == "yes\n"
    assert lightron("generate", run, "u:?<eot>a:y", "--no-chat") == "es\n"
    hot = "generate", run, "?", "--temperature", 50, "--max-new-tokens", 9
    first, again, other = (lightron(*hot, "--seed", seed) for seed in (1, 1, 2))
    assert "yes\n" != first == again != other
    assert lightron(*hot, "--seed", 1, "--plugins", "[tp, fsdp2: {size: 2}]", "--ranks", 4) == first


def test_a_system_prompt_comes_before_the_question(lightron, tmp_path):
    run = taught_to_say_yes(tmp_path, TEMPLATE, True)
    hot = "--temperature", 2, "--max-new-tokens", 30
    told = lightron("generate", run, "?", "--system", "no", *hot)
    assert told == lightron("generate", run, "s:no<eot>u:?<eot>a:", "--no-chat", *hot)
    assert told != lightron("generate", run, "?", *hot)


def test_a_template_that_was_not_used_is_not_exported(lightron, tmp_path):
    run = taught_to_say_yes(tmp_path, TEMPLATE, False)
    assert lightron("generate", run, "?") == "yes\n"
    assert "has no chat template" in lightron("generate", run, "?", "--chat", status=2)


def test_learned_positions_limit_the_text(lightron, tmp_path):
    model = {"config": GPT2 | {"vocab_size": 257, "n_positions": 23, "eos_token_id": None}}
    data = {"name": write_jsonl(tmp_path / "a.jsonl", [{"text": "a" * 500}])}
    train(tiny_config(tmp_path, [], model=model, dataset=data, training={"total_steps": 20}))
    assert lightron("generate", "run", "aaa") == "a" * 20 + "\n"
    assert "the prompt has 30 tokens" in lightron("generate", "run", "a" * 30, status=2)


def test_a_sample_without_a_tokenizer_is_refused_before_training(tmp_path):
    config = tiny_config(tmp_path, [], logging={"sample": "a"})
    with pytest.raises(LightronError, match=r"logging\.sample: a run on token ids"):
        train(config)
    assert not (config.output_dir / "metrics.jsonl").exists()
