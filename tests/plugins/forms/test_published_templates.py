"""Targets under the chat templates of published models, as the trl package ships them."""

import re

import pytest
from published import CONVERSATIONS, TEMPLATES, TOOLS, tokenizer_for, without_tags

from lightron_plugins.forms.chat.quirks import find_quirks
from lightron_plugins.forms.chat.template import Template, TemplateFailure, TemplateInputs
from lightron_plugins.forms.chat.turns import render_turns
from lightron_plugins.forms.messages import read_turns

THINK = r"(<think>|</think>|\s)*"
# Why our targets differ from the tagged ones: the templates, and the text that may differ.
ONLY_TAGGED = {
    "the model is stopped before it": (".*", r"\s*|\s*</s>"),
    "it ends an empty answer, whose call the template drops": (
        "idefics|smolvlm|lfm2|qwen2|llama3|olmo3_think|phi|smollm2",
        r"\s*(<end_of_utterance>|<\|(im_end|eot_id|end)\|>|</s>)\s*(</s>)?",
    ),
    "the generation prompt has it": (
        "laguna|muse_spark|nemotron|qwen3_[68]_v2|lfm2_2_5_v3|gemma4_v10",
        rf"\s*(<assistant>|<\|start\|>assistant|<\|channel>thought)?{THINK}",
    ),
}
ONLY_OURS = {
    "the generation prompt ends before it": (
        "deepseekv4|mistral_v2|qwen3_([568]|thinking)|diffusion_gemma",
        rf"{THINK}|<\|turn>model\n",
    ),
    "it is reasoning, which the generation prompt cannot have": (
        "glm|laguna|qwen3",
        rf"{THINK}Look at the s\w+\.{THINK}",
    ),
}


def is_explained(reasons, name, text):
    return any(re.match(who, name) and re.fullmatch(what, text) for who, what in reasons.values())


def difference(text, spans, others):
    """The stretches of `text` that `spans` cover and `others` do not."""
    kept = ["\0"] * len(text)
    for start, end in spans:
        kept[start:end] = text[start:end]
    for start, end in others:
        kept[start:end] = "\0" * (end - start)
    return list(filter(None, "".join(kept).split("\0")))


@pytest.mark.parametrize("name", TEMPLATES)
def test_targets_without_tags_are_the_tagged_ones(name):
    source = TEMPLATES[name]
    tokenizer = tokenizer_for(source)
    tagged, untagged = (Template(tokenizer, each) for each in (source, without_tags(source)))
    quirks, rendered = find_quirks(untagged), 0
    switches = [{"enable_thinking": on} for on in (False, True) if "enable_thinking" in source]
    for kind, messages in CONVERSATIONS.items():
        for arguments in switches or [{}]:
            setting = TemplateInputs(TOOLS if "call" in kind else None, arguments)
            turns = read_turns(messages)
            try:
                ours = render_turns(untagged, quirks, turns, setting)
            except TemplateFailure:
                with pytest.raises(TemplateFailure):  # transformers cannot render it either
                    tagged.render(messages, setting)
                continue
            rendered += 1
            learned = [ours.text[start:end] for start, end in ours.targets]
            assert "THEIRS" not in "".join(learned) and "High" in "".join(learned)
            spans = tagged.generation_spans([quirks.adapt(t.message) for t in turns], setting)
            for text in difference(ours.text, spans, ours.targets) if spans else ():
                assert is_explained(ONLY_TAGGED, name, text), (kind, arguments, text)
            for text in difference(ours.text, ours.targets, spans) if spans else ():
                assert is_explained(ONLY_OURS, name, text), (kind, arguments, text)
    assert rendered


@pytest.mark.parametrize("name", ["qwen3_training", "gptoss_training", "gemma4_training"])
def test_tags_are_read_as_transformers_reads_them(name):
    tokenizer, messages = tokenizer_for(TEMPLATES[name]), CONVERSATIONS["calls"]
    theirs = tokenizer.apply_chat_template(
        messages, chat_template=TEMPLATES[name], return_assistant_tokens_mask=True
    )
    template = Template(tokenizer, TEMPLATES[name])
    ours = render_turns(template, find_quirks(template), read_turns(messages), TemplateInputs())
    pairs = zip(theirs["input_ids"], theirs["assistant_masks"], strict=True)
    expected = tokenizer.decode([token for token, learned in pairs if learned])
    assert "".join(ours.text[start:end] for start, end in ours.targets) == expected


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("gptoss", ['"north"}<|call|>', "<|message|>High.<|end|>", '"south"}<|call|>']),
        ("glm4moe", ["</tool_call><|observation|>", "High.<|user|>", "call><|observation|>"]),
        ("gemma4", ["|><|tool_response>", "High.<turn|>", "<tool_call|><|tool_response>"]),
        ("qwen3", ["</tool_call><|im_end|>", "High.<|im_end|>", "</tool_call><|im_end|>"]),
    ],
)
def test_turns_end_with_the_token_that_stops_the_model(name, expected):
    template = Template(tokenizer_for(TEMPLATES[name]), TEMPLATES[name])
    turns = read_turns(CONVERSATIONS["calls"])
    ours = render_turns(template, find_quirks(template), turns, TemplateInputs(TOOLS))
    learned = [ours.text[start:end] for start, end in ours.targets]
    assert [text[-len(end) :] for text, end in zip(learned, expected, strict=True)] == expected
