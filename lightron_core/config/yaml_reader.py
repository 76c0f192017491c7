"""YAML without its traps: `3e-4` is a number, `no` a word, `010` ten, a repeated key an error.

PyYAML parses. Values are built here, to keep each key's line, and to refuse a file past a limit
before its aliases are expanded.
"""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from lightron_core.config.options import KeyPath, dotted
from lightron_core.errors import LightronError
from lightron_core.textfile import open_text

MAX_CHARACTERS = 256 * 1024
MAX_DEPTH = 32
MAX_VALUES = 20_000  # counted with aliases expanded

_INTEGER = re.compile(r"[-+]?\d[\d_]{0,99}")
_FLOAT = re.compile(r"[-+]?(\d[\d_]*\.?\d*|\.\d+)([eE][-+]?\d+)?")
_WORDS = {"true": True, "false": False, "null": None, "~": None, "": None}


class _Composer(yaml.SafeLoader):
    """Counts while it parses, so that a file past a limit is refused before the end of it."""

    depth = 0
    values = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth += 1
        self.values += 1
        _check_limits(self.depth, self.values, self.get_mark())
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node

    def resolve(self, kind: Any, value: Any, implicit: Any) -> str:
        return ""  # types are decided in _scalar, so any tag on a node is the user's


def _problem(text: str, mark: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=text, problem_mark=mark)


def _check_limits(depth: int, values: int, mark: Any) -> None:
    if depth > MAX_DEPTH:
        raise _problem(f"nested deeper than the limit of {MAX_DEPTH} levels", mark)
    if values > MAX_VALUES:
        raise _problem(f"past the limit of {MAX_VALUES:,} values, with aliases expanded", mark)


def _scalar(node: yaml.ScalarNode) -> Any:
    if node.style or node.tag:
        # JSON writes a character beyond 16 bits as two escapes.
        return node.value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    if _INTEGER.fullmatch(node.value):
        return int(node.value.replace("_", ""))
    if len(node.value) < 100 and _FLOAT.fullmatch(node.value):
        return float(node.value.replace("_", ""))
    return _WORDS.get(node.value.lower(), node.value)


@dataclass
class Document:
    """The values of a YAML or JSON text, and the line on which each key stands."""

    value: Any = None
    lines: dict[KeyPath, int] = field(default_factory=dict)
    _values: int = 0

    def build(self, node: yaml.Node, path: KeyPath, depth: int) -> Any:
        self._values += 1
        _check_limits(depth, self._values, node.start_mark)
        self.lines.setdefault(path, node.start_mark.line + 1)
        if node.tag not in ("", "tag:yaml.org,2002:str"):
            raise _problem(f"tags such as {node.tag} are not supported", node.start_mark)
        if isinstance(node, yaml.ScalarNode):
            return _scalar(node)
        if isinstance(node, yaml.SequenceNode):
            return [self.build(item, (*path, i), depth + 1) for i, item in enumerate(node.value)]
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key_node, value_node in node.value:
            key, mark = key_node.value, key_node.start_mark
            if not isinstance(key, str):
                raise _problem("a key must be a word", mark)
            if key in own:
                first = self.lines[*path, key]
                raise _problem(f"duplicate key {dotted((*path, key))}, first on line {first}", mark)
            self.lines[*path, key] = mark.line + 1
            value = self.build(value_node, (*path, key), depth + 1)
            if key != "<<":
                own[key] = value
                continue
            for other in value if isinstance(value, list) else [value]:
                if not isinstance(other, dict):
                    raise _problem("`<<` merges keys and values, nothing else", mark)
                merged = other | merged
        return merged | own


def read_yaml(text: str, origin: str) -> Document:
    if len(text) > MAX_CHARACTERS:
        raise LightronError(f"{origin}: larger than the limit of {MAX_CHARACTERS // 1024} KiB.")
    # Tabs indent JSON and end lines, where YAML forbids them for no reason that matters here.
    is_json = text.lstrip().startswith("{")
    lines = [
        line.replace("\t", " ") if is_json else line.rstrip(" \t") for line in text.split("\n")
    ]
    document = Document()
    try:
        if (node := yaml.compose("\n".join(lines), _Composer)) is not None:
            document.value = document.build(node, (), 1)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        cause = str(error.problem)
        if "'\\t'" in cause:
            cause = "found a tab, but YAML takes spaces"
        elif ":\xa0" in text:
            line = text.count("\n", 0, text.index(":\xa0")) + 1
            cause = "found a no-break space after a key, but YAML takes a plain one"
        elif error.context and error.context_mark:
            cause += f" ({error.context} from line {error.context_mark.line + 1})"
        raise LightronError(f"{origin}:{line}: {cause}.") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise LightronError(f"{origin}:{line}: control characters are not allowed.") from None
    return document


def read_yaml_file(path: Path) -> Document:
    with open_text(path) as stream:
        return read_yaml(stream.read(MAX_CHARACTERS + 1), str(path))
