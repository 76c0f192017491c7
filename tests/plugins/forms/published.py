"""The chat templates that the trl package ships, and conversations to render with them."""

import importlib.util
import re
from pathlib import Path

from lightron_core.loading.tokenizer import Tokenizer

FOLDER = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
TEMPLATES = {path.stem: path.read_text() for path in sorted(FOLDER.glob("*.jinja"))}
_TAG = re.compile(r"\{%([-+]?)\s*(end)?generation\s*([-+]?)%\}")
# What the models' own tokenizers have as single tokens.
_SPECIAL = re.compile(
    r"<[|\uff5c][^<>\s'\"{}]+>|<[^<>\s'\"{}]+\|>|\[/?[A-Z_]{3,}\]"
    r"|</?(?:think|tool_call|tool_response|start_of_turn|end_of_turn|end_of_utterance|assistant)>"
)


def without_tags(source):
    return _TAG.sub(
        lambda tag: f"{{%{tag[1]} {'endif' if tag[2] else 'if true'} {tag[3]}%}}", source
    )


def tokenizer_for(source):
    tokenizer = Tokenizer(None).full
    specials = sorted(set(_SPECIAL.findall(source)))
    tokenizer.add_special_tokens(
        {"bos_token": "<s>", "eos_token": "</s>", "additional_special_tokens": specials}
    )
    return tokenizer


def says(role, content, **more):
    return {"role": role, "content": content, **more}


def call(number, name, **arguments):
    function = {"name": name, "arguments": arguments}
    return {"id": f"call0000{number}", "type": "function", "function": function}


def result(number, name, content):
    return says("tool", content, tool_call_id=f"call0000{number}", name=name)


def tool(name):
    properties = {"port": {"type": "string", "description": "Where."}}
    parameters = {"type": "object", "properties": properties, "required": ["port"]}
    function = {"name": name, "description": "Looks it up.", "parameters": parameters}
    return {"type": "function", "function": function}


# All that is not the assistant's contains "THEIRS".
QUESTION, AGAIN = says("user", "THEIRS: the tide?"), says("user", "And THEIRS moon?")
TOOLS = [tool("tide"), tool("moon")]
CONVERSATIONS = {
    "plain": [QUESTION, says("assistant", "High."), AGAIN, says("assistant", "Full.")],
    "system": [says("system", "THEIRS rules."), QUESTION, says("assistant", "High.")],
    "reasoning": [
        QUESTION,
        says("assistant", "High.", reasoning_content="Look at the sea."),
        AGAIN,
        says("assistant", "Full.", reasoning_content="Look at the sky."),
    ],
    "calls": [
        QUESTION,
        says("assistant", "", tool_calls=[call(1, "tide", port="north")]),
        result(1, "tide", "THEIRS 3 m"),
        says("assistant", "High."),
        AGAIN,
        says("assistant", "", tool_calls=[call(2, "moon", port="south")]),
    ],
    "two calls": [
        QUESTION,
        says(
            "assistant", "Wait.", tool_calls=[call(1, "tide", port="a"), call(2, "moon", port="b")]
        ),
        result(1, "tide", {"THEIRS": 3}),
        result(2, "moon", "THEIRS full"),
        says("assistant", "High and full."),
    ],
}
