"""Preference data in the forms in which it is published."""

import csv

import pytest
from helpers import write_jsonl

from lightron_core import LightronError, parse_config
from lightron_core.data.corpus import Corpus
from lightron_core.loading.source import resolve_model
from lightron_plugins.commands.prepare.preview import _marked, _parts

TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
ANSWERS = {"chosen": "Cod.", "rejected": "Tern."}
FISH = "[user]A fish?|"


def turn(role):
    return lambda content: {"role": role, "content": content}


system, user, assistant, tool = map(turn, ("system", "user", "assistant", "tool"))


def whole(*start):
    return {side: [*start, assistant(text)] for side, text in ANSWERS.items()}


def read(folder, data, objective="dpo", template=TEMPLATE, length=200, **dataset):
    """The first row's sides with their targets marked, and the warnings."""
    (folder / "chat.jinja").write_text(template or "")
    name = data if isinstance(data, str) else write_jsonl(folder / "pairs.jsonl", data)
    how = {"chat_template": str(folder / "chat.jinja") if template else False, "packing": "none"}
    config = parse_config(
        {
            "model": {"config": {"model_type": "llama"}},
            "objective": objective,
            "dataset": {"name": name, "shuffle": False, **how, **dataset},
            "training": {"seq_length": length},
        }
    )
    corpus = Corpus(config, source := resolve_model(config.model))
    tokenizer = source.tokenizer.full if corpus.facts.is_text else None
    marked = (_marked(part, tokenizer, False) for _, part in _parts(corpus.training_row(0)))
    sides = ["".join(text for text, _ in parts).replace("<|end|>", "|") for parts in marked]
    return sides, " ".join(corpus.facts.warnings)


@pytest.mark.parametrize(
    ("record", "prompt"),
    [
        ({"system": "Be brief.", "question": "A fish?", **ANSWERS}, f"[system]Be brief.|{FISH}"),
        ({"input": "A fish?", **ANSWERS}, FISH),
        ({"instruction": "A", "input": "fish?", **ANSWERS}, "[user]A\n\nfish?|"),
        ({"prompt": "A fish?", "messages": [user("A fish?"), assistant("Cod.")], **ANSWERS}, FISH),
        ({"conversations": [user("A fish?"), assistant("Eel.")], **ANSWERS}, FISH),
        (
            {
                "prompt": "A fish?",
                "messages": whole(user("A fish?"))["chosen"],
                **whole(user("A fish?")),
            },
            FISH,
        ),
        (whole(assistant("Hi."), user("A fish?")), f"[assistant]Hi.|{FISH}"),
        (
            {"prompt": "A fish?", **whole(assistant("Hi."), user("A fish?"))},
            f"[assistant]Hi.|{FISH}",
        ),
        ({"prompt": [user("A fish?")], **whole(tool("cod"))}, f"{FISH}[tool]cod|"),
        (
            {"prompt": [user("Hi"), assistant("Ho")], **whole(user("A fish?"))},
            f"[user]Hi|[assistant]Ho|{FISH}",
        ),
        ({"prompt": [system("S"), user("A fish?")], **whole(user("A fish?"))}, f"[system]S|{FISH}"),
    ],
)
def test_the_prompt_stands_once_before_each_answer(tmp_path, record, prompt):
    expected = [f"{prompt}[assistant]«{text}|»" for text in ANSWERS.values()]
    assert read(tmp_path, [record]) == (expected, "")


def test_answers_that_repeat_the_prompt_lose_it_with_a_warning(tmp_path):
    record = {"prompt": "A fish?"} | {side: f"A fish? {text}" for side, text in ANSWERS.items()}
    sides, warnings = read(tmp_path, [record], template=None)
    assert sides == ["A fish?« Cod.|»", "A fish?« Tern.|»"] and "begin with the prompt" in warnings


@pytest.mark.parametrize("prompt", ["\n\nHuman: A fish?\n\nAssistant:", "Name a fish."])
def test_whole_texts_learn_only_what_follows_their_prompt(tmp_path, prompt):
    start = " The " if "Human" in prompt else " "
    record = {"chosen": f"{prompt}{start}cod", "rejected": f"{prompt}{start}cat"}
    assert read(tmp_path, [record]) == ([f"{prompt}«{start}{x}|»" for x in ("cod", "cat")], "")


def test_a_prompt_under_an_unknown_name_is_missed_aloud(tmp_path):
    warnings = read(tmp_path, [{"riddle": "A fish?", **ANSWERS}])[1]
    assert "a pair has no prompt" in warnings and "`riddle` is not used" in warnings


@pytest.mark.parametrize("other", ["A bird?", {"id": 1, "text": "A bird?"}, ["A bird?"]])
def test_a_second_prompt_is_named(tmp_path, other):
    warnings = read(tmp_path, [{"prompt": "A fish?", "question": other, **ANSWERS}])[1]
    assert "`question` is not used" in warnings


def test_a_tables_lists_beside_a_question_are_text(tmp_path):
    (path := tmp_path / "pairs.csv").write_text('question,chosen,rejected\nSort.,"[1, 2]","[2, 1]"')
    assert read(tmp_path, str(path))[0][0] == "[user]Sort.|[assistant]«[1, 2]|»"


def test_text_that_looks_like_ids_is_text_except_in_a_table(tmp_path):
    record = {"prompt": "[5]", "chosen": "[1, 2]", "rejected": "[2, 1]"}
    assert read(tmp_path, [record])[0][0] == "[user][5]|[assistant]«[1, 2]|»"
    for prompt, expected in (("[5]", " 5 « 1 2 »"), ("Sort.", "[user]Sort.|[assistant]«[1, 2]|»")):
        with (path := tmp_path / "pairs.csv").open("w") as file:
            csv.writer(file).writerows([record, (record | {"prompt": prompt}).values()])
        assert read(tmp_path, str(path))[0][0] == expected


@pytest.mark.parametrize("empty", ["", [], [assistant("")], [assistant("Tern.") | {"weight": 0}]])
def test_a_pair_with_an_answer_that_has_no_target_is_left_out(tmp_path, empty):
    pairs = [
        {"prompt": "Why?", "chosen": "So.", "rejected": empty},
        {"prompt": "A fish?", **ANSWERS},
    ]
    assert read(tmp_path, pairs)[0][0] == f"{FISH}[assistant]«Cod.|»"


def test_a_pair_that_truncation_leaves_without_answers_is_left_out(tmp_path):
    with pytest.raises(LightronError, match="one of its answers has no target"):
        read(tmp_path, [{"prompt": "A very long question?", **ANSWERS}], length=8)


def test_the_chosen_conversation_as_a_completion_does_not_repeat_its_prompt(tmp_path):
    record = {"prompt": "A fish?", **whole(user("A fish?"))}
    found = read(tmp_path, [record], "next-token", columns={"completion": "chosen"})
    assert found == ([f"{FISH}[assistant]«Cod.|»"], "")


def test_a_turns_loss_weight(tmp_path):
    turns = [user("A fish?"), assistant("Tern.") | {"loss_weight": 0.0}, user("No.")]
    record = {"messages": [*turns, assistant("Cod.") | {"loss_weight": 0.5}]}
    [row], warnings = read(tmp_path, [record], "next-token")
    assert row.count("«") == 1 and row.endswith("«Cod.|»") and "neither 0 nor 1" in warnings
