"""The targets of a conversation are what the model must write, and nothing else."""

import json
from itertools import groupby

import datasets
import pyarrow.parquet
import pytest
import transformers
from helpers import write_jsonl
from published import call, says
from rows import corpus_of, epoch

from lightron_core import LightronError
from lightron_core.loading.tokenizer import Tokenizer
from lightron_plugins.forms.chat import renderer
from lightron_plugins.forms.chat.quirks import find_quirks
from lightron_plugins.forms.chat.template import Template, TemplateInputs
from lightron_plugins.forms.chat.turns import render_turns
from lightron_plugins.forms.messages import read_turns

TURNS = [
    ("system", "Be brief."),
    ("user", "ok"),
    ("assistant", "ok"),
    ("user", "More?"),
    ("assistant", " No. "),
]
MESSAGES = [{"role": role, "content": content} for role, content in TURNS]


def each(body, prompt=""):
    loop = "{% for m in messages %}" + body + "{% endfor %}"
    return loop + "{% if add_generation_prompt %}" + prompt + "{% endif %}"


IF_ASSISTANT = "{% if m.role == 'assistant' %}"
PLAIN = each("<s>{{ m.role }}\n{{ m.content }}<eot>\n", "<s>assistant\n")
CALLS = PLAIN.replace(
    "<eot>",
    "{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments | tojson }}"
    "{% endfor %}<eot>",
)
TAGGED = "{% generation %}{{ m.content }}{% endgeneration %}"
TEMPLATES = {
    "unmarked": (PLAIN, ["ok<eot>", " No. <eot>"]),
    "tags before the stop": (
        PLAIN.replace("{{ m.content }}", f"{IF_ASSISTANT}A:{TAGGED}{{% else %}}x{{% endif %}}"),
        ["ok<eot>", " No. <eot>"],
    ),
    "trimming": (
        each(
            IF_ASSISTANT
            + " {{ m.content | trim }} <|end|>{% else %}[I]{{ m.content }}[/I]{% endif %}"
        ),
        [" ok <|end|>", " No. <|end|>"],
    ),
    "last turn differs": (
        each(
            "<s>{{ m.role }}\n{{ '<think></think>' if loop.last and m.role == 'assistant' }}"
            "{{ m.content }}{{ '<|end|>' if loop.last and m.role == 'assistant' else '<eot>' }}",
            "<s>assistant\n",
        ),
        ["ok<eot>", "<think></think> No. <|end|>"],
    ),
    "system moves to the last question": (
        each(
            "{% if m.role == 'user' %}[I]{{ messages[0].content if loop.revindex < 3 }}{{ "
            "m.content }}[/I]{% elif m.role != 'system' %}{{ m.content }}<eot>{% endif %}"
        ),
        ["ok<eot>", " No. <eot>"],
    ),
    "plain text": (
        each("{{ m.role }}: {{ m.content }}\n\n", "assistant: ")
        + "{{ '' if add_generation_prompt else '<|end|>' }}",
        ["ok\n\n", " No. \n\n<|end|>"],
    ),
    "no generation prompt, so the model writes its own header": (
        each("<s>{{ m.role }}:{{ m.content }}<eot>"),
        ["<s>assistant:ok<eot>", "<s>assistant: No. <eot>"],
    ),
    "the next turn's opening stops the model": (
        each("<s>{{ m.role }}:{{ m.content }}", "<s>assistant:"),
        ["ok<s>", " No. <s>"],
    ),
    "it reads the text's length": (
        each("<s>{{ m.role }}:{{ m.content | length }}{{ m.content }}<eot>", "<s>assistant:"),
        ["2ok<eot>", "5 No. <eot>"],
    ),
}


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    full = Tokenizer(None).full
    full.add_special_tokens({"additional_special_tokens": ["<s>", "<eot>"], "pad_token": "<|end|>"})
    full.chat_template = TEMPLATES["unmarked"][0]
    full.save_pretrained(folder := tmp_path_factory.mktemp("tokenizer"))
    return str(folder)


def corpus_with(folder, tokenizer, records, template=None, **dataset):
    if template:
        (folder / "chat.jinja").write_text(template)
        dataset["chat_template"] = str(folder / "chat.jinja")
    name = records if isinstance(records, str) else write_jsonl(folder / "a.jsonl", records)
    return corpus_of(name=name, tokenizer=tokenizer, **dataset)


def read(folder, tokenizer, record, template=None, **dataset):
    """The text of the example, and its stretches of targets."""
    [row] = epoch(corpus_with(folder, tokenizer, [record], template, **dataset))
    decode = transformers.AutoTokenizer.from_pretrained(tokenizer).decode
    runs = groupby(row["targets"], lambda target: target != -100)
    return decode(row["input_ids"]), [decode(list(run)) for learned, run in runs if learned]


@pytest.mark.parametrize("kind", TEMPLATES)
def test_each_kind_of_template(tmp_path, tokenizer, kind):
    template, expected = TEMPLATES[kind]
    assert read(tmp_path, tokenizer, {"messages": MESSAGES}, template)[1] == expected


@pytest.mark.parametrize(
    ("record", "columns"),
    [
        (
            {
                "conversations": [
                    {"from": "human", "value": "Q\n\nx"},
                    {"from": "gpt", "value": "7"},
                ]
            },
            {},
        ),
        ({"instruction": "Q", "input": "x", "output": "7", "text": "unused"}, {}),
        ({"prompt": "Q\n\nx", "completion": 7}, {}),
        ({"prompt": [{"role": "user", "content": "Q\n\nx"}], "completion": "7"}, {}),
        (
            {"Question": "Q\n\nx", "answer": "7", "text": "unused"},
            {"prompt": "question", "completion": "answer"},
        ),
        (
            {
                "chat": (
                    '[{"role": "user", "content": "Q\\n\\nx"}, {"role": "assistant", "content": '
                    '"7"}]'
                )
            },
            {"messages": "chat"},
        ),
    ],
)
def test_each_form_of_example(tmp_path, tokenizer, record, columns):
    expected = "<s>user\nQ\n\nx<eot>\n<s>assistant\n7<eot>\n", ["7<eot>"]
    assert read(tmp_path, tokenizer, record, columns=columns) == expected


def test_a_completion_without_a_template(tmp_path, tokenizer):
    record = {"prompt": "1+1=", "completion": "2"}
    assert read(tmp_path, tokenizer, record, chat_template=False) == ("1+1=2<|end|>", ["2<|end|>"])


def test_smollm2s_own_template(tmp_path, hub_model):
    folder = str(hub_model("HuggingFaceTB/SmolLM2-135M-Instruct"))
    text, learned = read(tmp_path, folder, {"messages": MESSAGES[1:]})
    assert text == transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(
        MESSAGES[1:], tokenize=False
    )
    assert learned == ["ok<|im_end|>", " No. <|im_end|>"]


@pytest.mark.parametrize(
    "record",
    [
        {"messages": MESSAGES[1:3]},
        {"messages": MESSAGES[:3]},
        {"prompt": MESSAGES[1:2], "completion": "ok"},
        {"prompt": "ok", "completion": "ok"},
    ],
)
def test_system_tools_and_a_fixed_date_reach_the_template(tmp_path, tokenizer, record):
    opening = "{{ strftime_now('%d %b %Y') }} {{ tools[0].name if tools }} "
    (path := tmp_path / "chat.jinja").write_text(opening + each("{{ m.content }}<eot>"))
    record = record | {"system": "Be brief.", "tools": [{"name": "add"}]}
    expected = "01 Jan 2026 add Be brief.<eot>ok<eot>ok<eot>", ["ok<eot>"]
    assert read(tmp_path, tokenizer, record, chat_template=str(path)) == expected


@pytest.mark.parametrize("template", ["unmarked", "tags before the stop"])
@pytest.mark.parametrize("switch", [{"weight": 0}, {"train": False}, {"masked": True}])
def test_a_turn_marked_so_is_not_learned(tmp_path, tokenizer, switch, template):
    record = {"messages": [*MESSAGES[:2], MESSAGES[2] | switch, *MESSAGES[3:]]}
    assert read(tmp_path, tokenizer, record, TEMPLATES[template][0])[1] == [" No. <eot>"]


@pytest.mark.parametrize(
    "answer",
    [
        says("assistant", [{"text": "One "}, {"text": "<b>two</b>", "weight": 0}, {"text": " 3"}]),
        says(
            "assistant",
            "One <b>two</b> 3",
            train_detail=[
                {"begin_offset": 0, "end_offset": 3, "train": True},
                {"begin_offset": 4, "end_offset": 13, "train": False},
                {"begin_offset": 14, "end_offset": 15, "train": True},
            ],
        ),
    ],
)
def test_a_part_marked_so_is_not_learned(tmp_path, tokenizer, answer):
    assert read(tmp_path, tokenizer, {"messages": [MESSAGES[1], answer]})[1] == ["One ", " 3<eot>"]


def calling(name, **arguments):
    return says("assistant", "", tool_calls=[call(1, name, **arguments)])


AS_TEXT = {"function": {"name": "tide", "arguments": '{"port":"north"}'}}
SHAREGPT = {
    "human": "ok",
    "function_call": json.dumps(AS_TEXT["function"]),
    "observation": '{"m": 3}',
}


@pytest.mark.parametrize(
    "turns",
    [
        [MESSAGES[1], calling("tide", port="north"), says("tool", {"m": 3})],
        [MESSAGES[1], says("assistant", None, tool_calls=[AS_TEXT]), says("tool", '{"m": 3}')],
        [
            MESSAGES[1],
            {"role": "assistant", "function_call": AS_TEXT["function"]},
            says("function", {"m": 3}),
        ],
        [{"from": who, "value": what} for who, what in SHAREGPT.items()],
    ],
)
def test_calls_and_results_in_each_form(tmp_path, tokenizer, turns):
    text, learned = read(tmp_path, tokenizer, {"messages": [*turns, MESSAGES[2]]}, CALLS)
    assert learned == ['tide{"port": "north"}<eot>', "ok<eot>"] and '{"m": 3}<eot>' in text


def test_a_template_that_counts_calls_and_checks_their_order(tmp_path, tokenizer):
    template = "{% set seen = namespace(calls=0) %}" + PLAIN.replace(
        "<eot>",
        "{{ raise_exception('no call') if m.role == 'tool' and not loop.previtem.tool_calls }}"
        "{% for c in m.tool_calls %}{% set seen.calls = seen.calls + 1 %}#{{ seen.calls }}"
        "{% endfor %}<eot>",
    )
    turns = [MESSAGES[1], calling("a"), says("tool", "3"), MESSAGES[2], MESSAGES[3], calling("b")]
    learned = read(tmp_path, tokenizer, {"messages": turns}, template)[1]
    assert learned == ["#1<eot>", "ok<eot>", "#2<eot>"]


def test_every_file_format_gives_the_same_tokens(tmp_path, tokenizer):
    answers = calling("tide", port="north"), calling("moon", day=1), MESSAGES[2] | {"weight": 1}
    records = [{"messages": [MESSAGES[1], answer]} for answer in answers]
    lines = write_jsonl(tmp_path / "b.jsonl", records)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "b.parquet")
    loaded = datasets.load_dataset("json", data_files=lines, cache_dir=tmp_path / "hub")["train"]
    assert "Json" in str(loaded.features)
    loaded.save_to_disk(tmp_path / "saved")
    loaded.to_parquet(tmp_path / "json.parquet")
    cells = [{"messages": json.dumps(record["messages"])} for record in records]
    datasets.Dataset.from_list(cells).to_csv(tmp_path / "b.csv")
    first, *others = (
        epoch(corpus_with(tmp_path, tokenizer, str(tmp_path / name), CALLS))
        for name in ("b.jsonl", "b.parquet", "saved", "json.parquet", "b.csv")
    )
    assert len(first) == 3 and others == [first] * 4


def test_alpacas_history_is_learned(tmp_path, tokenizer):
    record = {"instruction": "c", "output": "d", "history": [["a", "b"]]}
    assert read(tmp_path, tokenizer, record)[1] == ["b<eot>", "d<eot>"]


@pytest.mark.parametrize(
    "record",
    [{"text": "ab<|end|>"}, {"text": "ab<|end|>\n"}, {"prompt": "a", "completion": "b<|end|>"}],
)
def test_an_end_token_is_not_added_twice(tmp_path, tokenizer, record):
    assert read(tmp_path, tokenizer, record, chat_template=False) == ("ab<|end|>", ["b<|end|>"])


def test_template_arguments_of_the_run_and_of_a_record(tmp_path, tokenizer):
    template = PLAIN.replace("\n{{", "\n{{ 'hm' if enable_thinking and loop.index == 2 }}{{")
    record, thinks = {"messages": MESSAGES[1:3]}, {"enable_thinking": True}
    for own, expected in (
        ({}, "hmok<eot>"),
        ({"enable_thinking": False}, "ok<eot>"),
        ({"chat_template_kwargs": '{"enable_thinking": false}'}, "ok<eot>"),
    ):
        learned = read(tmp_path, tokenizer, record | own, template, chat_template_kwargs=thinks)[1]
        assert learned == [expected]
    with pytest.raises(LightronError, match="template never reads `enable_thinking`"):
        read(tmp_path, tokenizer, record, chat_template_kwargs=thinks)


def test_what_a_template_drops_is_told_once_with_its_count_and_first_line(tmp_path, tokenizer):
    template = each(
        "{% if m.role != 'system' %}<s>{{ m.role }}:{{ m.content }}<eot>{% endif %}",
        "<s>assistant:",
    )
    thoughtful = MESSAGES[2] | {"reasoning_content": "Well."}
    talks = [MESSAGES[1:3], MESSAGES[:3], [MESSAGES[1], calling("a")], [*MESSAGES[:2], thoughtful]]
    corpus = corpus_with(tmp_path, tokenizer, [{"messages": t} for t in talks], template)
    assert [warning.replace(f"{tmp_path}/", "") for warning in corpus.facts.warnings] == [
        "the chat template drops a system prompt: in 2 examples, first at a.jsonl:2",
        "the chat template drops a tool call: in 1 example, first at a.jsonl:3. To learn calls, "
        "name a template that prints them in dataset.chat_template",
        "an answer is empty, and is not learned: in 1 example, first at a.jsonl:3",
        "the chat template drops reasoning: in 1 example, first at a.jsonl:4",
    ]
    assert set(epoch(corpus)[2]["targets"]) == {-100}


@pytest.mark.parametrize(
    ("record", "word"),
    [
        ({"prompt": "a", "completion": "b", "label": False}, "`label` marks answers"),
        ({"messages": MESSAGES[1:3], "rejected": MESSAGES[3:]}, "preference data"),
    ],
)
def test_data_for_another_kind_of_training_gets_a_warning(tmp_path, tokenizer, record, word):
    [warning] = corpus_with(tmp_path, tokenizer, [record]).facts.warnings
    assert word in warning


def test_the_work_grows_linearly_with_the_turns(tokenizer, monkeypatch):
    template = Template(Tokenizer(None).full, CALLS)
    quirks, render, sizes = find_quirks(template), template.render, []
    monkeypatch.setattr(template, "render", lambda m, *r: sizes.append(len(m)) or render(m, *r))
    turns = read_turns([*MESSAGES[:2], *[calling("tide"), says("tool", "3 m")] * 1000])
    assert len(render_turns(template, quirks, turns, TemplateInputs()).targets) == 1000
    assert sum(sizes) < 10 * len(turns)


@pytest.mark.parametrize(
    "program",
    [
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{{ 'a' * 10 ** 10 }}",
    ],
)
@pytest.mark.parametrize("place", ["dataset.chat_template", "a.jsonl:40"])
def test_a_template_that_never_ends_is_stopped(tmp_path, tokenizer, monkeypatch, program, place):
    monkeypatch.setattr(renderer, "SECONDS", 1.0)
    condition = "messages[0].content == '39'" if "jsonl" in place else "true"
    template = f"{{% if {condition} %}}{program}{{% endif %}}{PLAIN}"
    records = [{"prompt": str(number), "completion": "b"} for number in range(50)]
    with pytest.raises(LightronError, match=f"{place}: the chat template does not end"):
        corpus_with(tmp_path, tokenizer, records, template)
    assert corpus_with(tmp_path, tokenizer, [{"text": "ab"}], template).facts.is_text
