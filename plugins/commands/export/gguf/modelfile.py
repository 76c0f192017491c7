"""An Ollama Modelfile. It takes a Go template, which is made from what the Jinja one prints."""

import json
import re
from collections.abc import Mapping
from typing import Any

from jinja2 import TemplateError

from lightron_core.api.data import Tokenizer
from lightron_plugins.commands.export.gguf.vocabulary import stop_ids

_MARK = "\ue000"  # a character for private use stands for each turn's text
_ROLES = {"s": "system", "u": "user", "a": "assistant"}
_IS_LAST = "eq (len (slice $.Messages $i)) 1"


def modelfile(
    tokenizer: Tokenizer, model: str, adapter: str | None, arguments: Mapping[str, Any]
) -> tuple[str, list[str]]:
    """Its text, and warnings. `arguments` are those of the chat template."""
    lines, warnings = [f"FROM ./{model}", *([f"ADAPTER ./{adapter}"] if adapter else [])], []
    if tokenizer.full.chat_template:
        if template := _go_template(tokenizer, arguments):
            lines.append(f'TEMPLATE """{template}"""')
        else:
            warnings.append(
                "the Modelfile has no TEMPLATE, since the chat template does not print each turn "
                "by itself. Ollama will guess one; llama.cpp uses the file's own."
            )
    stops = tokenizer.full.convert_ids_to_tokens(stop_ids(tokenizer))
    lines += [
        f'PARAMETER stop "{each}"' for each in stops if each and not re.search('["\r\n]', each)
    ]
    return "\n".join(lines) + "\n", warnings


def _go_template(tokenizer: Tokenizer, arguments: Mapping[str, Any]) -> str | None:
    def around(roles: str) -> list[str]:
        """What the template prints before, between and after these turns."""
        turns = [{"role": _ROLES[role], "content": _MARK} for role in roles]
        try:
            text = tokenizer.full.apply_chat_template(
                turns, tokenize=False, add_generation_prompt=True, **arguments
            )
        except (TemplateError, TypeError):
            return []
        start = tokenizer.full.bos_token if tokenizer.start_ids else ""  # Ollama adds it
        return list(text.removeprefix(start).split(_MARK))

    if len(plain := around("uau")) != 4:
        return None
    first, to_answer, to_question, last = plain
    if around("uauau") != [first, *[to_answer, to_question] * 2, last]:
        return None
    opening = _text(first)
    if with_system := around("suau"):  # or else the template refuses a system prompt
        if with_system[2:] != plain[1:]:
            return None
        before, after = map(_text, with_system[:2])
        opening = _if(".System", before + "{{ .System }}" + after, opening)
    question = "{{ .Content }}" + _if(_IS_LAST, _text(last), _text(to_answer))
    answer = "{{ .Content }}" + _if(_IS_LAST, "", _text(to_question))
    turn = _if('eq .Role "user"', question, _if('eq .Role "assistant"', answer, ""))
    return opening + "{{ range $i, $_ := .Messages }}" + turn + "{{ end }}"


def _text(text: str) -> str:
    """As a string in an action, so that nothing in it is read as one."""
    return "{{ " + json.dumps(text, ensure_ascii=False) + " }}"


def _if(condition: str, then: str, otherwise: str) -> str:
    return "{{ if " + condition + " }}" + then + "{{ else }}" + otherwise + "{{ end }}"
