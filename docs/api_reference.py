"""Makes api.md from the source of the public names, so that it reads alike on any Python."""

import ast
import inspect
from collections import defaultdict
from pathlib import Path

import lightron_core
from lightron_core import api, testing

ROOT = Path(lightron_core.__file__).parents[1]
INTRODUCTION = """\
# API reference

<!-- Written by docs/generate.py. Change the docstrings, and run `make docs`. -->

The public classes and functions, by the file that defines them. Import them from `lightron_core`,
or from `lightron_core.testing` where it says so. [Writing a plugin](plugins.md) shows their use.
"""


def first_paragraph(docstring: str | None) -> str:
    return " ".join((docstring or "").split("\n\n")[0].split())


def call(function: ast.FunctionDef) -> str:
    if any(ast.unparse(each).endswith("property") for each in function.decorator_list):
        return function.name
    arguments = function.args
    names = [each.arg for each in arguments.args if each.arg not in ("self", "cls")]
    if arguments.vararg:
        names.append(f"*{arguments.vararg.arg}")
    names += [f"{each.arg}=" for each in arguments.kwonlyargs]
    if arguments.kwarg:
        names.append(f"**{arguments.kwarg.arg}")
    return f"{function.name}({', '.join(names)})"


def members(body: list[ast.stmt]) -> dict[str, str]:
    """Methods and fields, each with its docstring."""
    found = {}
    for node, following in zip(body, [*body[1:], None], strict=True):
        if isinstance(node, ast.FunctionDef):
            found[call(node)] = first_paragraph(ast.get_docstring(node))
        elif isinstance(node, ast.AnnAssign | ast.Assign):
            name = ast.unparse(node.target if isinstance(node, ast.AnnAssign) else node.targets[0])
            is_described = isinstance(following, ast.Expr)
            found[name] = first_paragraph(following.value.value) if is_described else ""
    return {name: text for name, text in found.items() if not name.startswith("_")}


def describe(node: ast.FunctionDef | ast.ClassDef) -> str:
    summary = first_paragraph(ast.get_docstring(node))
    if isinstance(node, ast.FunctionDef):
        return f"**`{call(node)}`** {summary}".rstrip()
    found = members(node.body)
    lines = [f"- `{name}`: {text}" for name, text in found.items() if text]
    if others := [f"`{name}`" for name, text in found.items() if not text]:
        lines.append(f"- {', '.join(others)}")
    heading = f"**class `{node.name}`** {summary}".rstrip()
    return "\n".join([heading, "", *lines]).rstrip()


def api_reference() -> str:
    names_by_file = defaultdict(set)
    for module in (api, testing):
        for name in module.__all__:
            value = inspect.unwrap(getattr(module, name))
            if inspect.isclass(value) or inspect.isfunction(value):
                names_by_file[Path(inspect.getfile(value))].add(name)
    parts = [INTRODUCTION]
    for file, names in sorted(names_by_file.items()):
        path = file.relative_to(ROOT)
        parts.append(f"## [{path.relative_to('lightron_core')}](../{path})\n")
        if not names & set(api.__all__):
            parts.append("From `lightron_core.testing`.\n")
        for node in ast.parse(file.read_text()).body:
            if getattr(node, "name", None) in names:
                parts.append(describe(node) + "\n")
    return "\n".join(parts)
