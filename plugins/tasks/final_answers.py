"""Finds the final answer in a text, and compares it with the right one."""

import re
from decimal import Decimal
from typing import Any

_TAGGED = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL)
_DECORATION = re.compile(r"\\(?:text|textbf|mathbf|mathrm)\{([^{}]*)\}|\*\*(?!\d+$)|\\[,!]")
_NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:\d+(?:,\d{3}(?!\d))*(?:\.\d+)?|\.\d+)(?:e[-+]?\d{1,3})?")
_ENDS_IN_AN_OPERATOR = re.compile(r"(?:[\d)}] ?[-+*/\u00d7\u00f7]|[\^{_\u221a]|\\times|\\cdot) ?$")
_BEGINS_WITH_A_FACTOR = re.compile(r" ?(?:\\pi|\u03c0)")


def agrees(text: str, right: Any) -> bool:
    given, right = _final(text), _final(str(right))
    if not _NUMBER.fullmatch(number := right.strip("\\$% ")):
        return given.replace(" ", "") == right.replace(" ", "")
    if not (found := list(_NUMBER.finditer(given))):
        return False
    start, end = found[-1].span()
    if _ENDS_IN_AN_OPERATOR.search(given[:start][-9:]) or _BEGINS_WITH_A_FACTOR.match(given, end):
        return False
    return Decimal(given[start:end].replace(",", "")) == Decimal(number.replace(",", ""))


def _final(text: str) -> str:
    text = (_TAGGED.findall(text) or [text])[-1].strip()
    if "\\boxed{" in text:
        text = _up_to_its_brace(text.rpartition("\\boxed{")[2])
    elif "####" in (last_line := text.rpartition("\n")[2]):
        text = last_line.rpartition("####")[2]
    text = _DECORATION.sub(r"\1", text).replace("\u2212", "-").replace("{,}", ",")
    return " ".join(text.split()).casefold().removesuffix(".")


def _up_to_its_brace(text: str) -> str:
    """Nothing, if it is never closed."""
    depth = 1
    for brace in re.finditer("[{}]", text):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return text[: brace.start()]
    return ""
