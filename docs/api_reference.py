"""Makes api.md from the source of the public names, so that it reads alike on any Python."""

import ast
import importlib
import inspect
from pathlib import Path
from types import ModuleType

import lightron_core
from lightron_core import released

ROOT = Path(lightron_core.__file__).parents[1]
INTRODUCTION = """\
# API reference

<!-- Written by docs/generate.py. Change the docstrings, and run `make docs`. -->

The public names, by who needs them. Their members without a leading underscore are public too,
and all else is private. [Components](components.md) and [Lightron as a library](library.md) show
the few that most need.
"""
READERS = {
    "lightron_core": "For a program that trains",
    "lightron_core.api": "For any component",
    "lightron_core.api.parallel": "For a plugin of the stack",
    "lightron_core.api.family": "For a family",
    "lightron_core.api.learning": "For an objective or optimizer",
    "lightron_core.api.data": "For a source or form",
    "lightron_core.api.kernels": "For a kernel",
    "lightron_core.api.sampling": "For a sampler or task",
    "lightron_core.api.commands": "For a command",
    "lightron_core.api.tools": "For a reporter, or a command's work",
    "lightron_core.testing": "For tests",
}
LISTS = {  # modules that are themselves a list, each after the reader who needs it
    "lightron_core.api.parallel": {
        "Hooks": "engine.hookspecs",
        "Seams": "model.seams",
        "Events of a plugin": "engine.events",
    },
    "lightron_core.api.kernels": {"Operations": "model.operations"},
    "lightron_core.api.tools": {"Events of a reporter": "run.report_events"},
}


def one_line(docstring: str | None) -> str:
    """Its paragraphs, up to the first that is a picture or code."""
    words = []
    for paragraph in inspect.cleandoc(docstring or "").split("\n\n"):
        if paragraph.startswith(" "):
            break
        words += paragraph.split()
    return " ".join(words)


def call(function: ast.FunctionDef, name: str) -> str:
    if any(ast.unparse(each).endswith("property") for each in function.decorator_list):
        return name
    arguments = function.args
    required = len(arguments.args) - len(arguments.defaults)
    names = [f"{each.arg}{'=' * (n >= required)}" for n, each in enumerate(arguments.args)]
    if arguments.vararg:
        names.append(f"*{arguments.vararg.arg}")
    names += [f"{each.arg}=" for each in arguments.kwonlyargs]
    if arguments.kwarg:
        names.append(f"**{arguments.kwarg.arg}")
    return f"{name}({', '.join(each for each in names if each not in ('self', 'cls'))})"


def members(body: list[ast.stmt], prefix: str = "") -> dict[str, str]:
    """Functions, and assigned names that begin with `prefix`, each with its docstring."""
    found = {}
    for node, following in zip(body, [*body[1:], None], strict=True):
        if isinstance(node, ast.FunctionDef) and node.name == "__init__":
            found |= {k: text for k, text in members(node.body, "self.").items() if text}
        elif isinstance(node, ast.FunctionDef) and not prefix:
            found[call(node, node.name)] = one_line(ast.get_docstring(node))
        elif isinstance(node, ast.AnnAssign | ast.Assign):
            name = ast.unparse(node.target if isinstance(node, ast.AnnAssign) else node.targets[0])
            text = getattr(getattr(following, "value", None), "value", None)
            is_described = isinstance(following, ast.Expr) and isinstance(text, str)
            if name.strip("(").startswith(prefix):
                found[name.strip("()").replace(prefix, "")] = one_line(text) if is_described else ""
    return {name: text for name, text in found.items() if not name.startswith("_")}


def as_list(found: dict[str, str]) -> str:
    lines = [f"- `{name}`: {text}\n" for name, text in found.items() if text]
    if others := [f"`{name}`" for name, text in found.items() if not text]:
        lines.append(f"- {', '.join(others)}\n")
    return "".join(lines)


def parse(module: ModuleType) -> ast.Module:
    return ast.parse(Path(inspect.getfile(module)).read_text())


def link(module: ModuleType) -> str:
    return f"[Source](../{Path(inspect.getfile(module)).relative_to(ROOT)})."


def definition(module: ModuleType, name: str) -> tuple[ModuleType, ast.stmt | str]:
    """Follows imports to the class or function, or to the docstring of another value."""
    value = inspect.unwrap(getattr(module, name))
    home = inspect.getmodule(value) if inspect.isclass(value) or inspect.isfunction(value) else None
    if home and home.__name__.startswith("lightron_core"):
        for node in parse(home).body:
            if getattr(node, "name", None) == name:
                return home, node
    for node in parse(module).body:
        is_import = isinstance(node, ast.ImportFrom) and name in [a.name for a in node.names]
        if is_import and not inspect.ismodule(value):
            return definition(importlib.import_module(node.module), name)
    return module, members(parse(module).body).get(name, "")


def describe_class(home: ModuleType, node: ast.ClassDef) -> str:
    texts = [one_line(ast.get_docstring(node))]
    for each in node.body:
        if getattr(each, "name", None) == "__init__" and (text := ast.get_docstring(each)):
            texts.append(f"`{call(each, node.name)}`: {one_line(text)}")
    summary = " ".join(filter(None, [*texts, link(home)]))
    return f"### `{node.name}`\n\n{summary}\n\n{as_list(members(node.body))}".rstrip() + "\n"


def describe_list(title: str, module: ModuleType) -> str:
    found = {name: text for name, text in members(parse(module).body).items() if text}
    return f"### {title}\n\n{one_line(module.__doc__)} {link(module)}\n\n{as_list(found)}"


def section(name: str, described: set[int]) -> list[str]:
    module = importlib.import_module(name)
    names = set(module.__all__) - set(released.FLAT_NAMES if module is lightron_core else ())
    classes, others = [], {}
    for each in sorted(names):
        home, node = definition(module, each)
        if isinstance(node, ast.ClassDef) and id(getattr(module, each)) not in described:
            classes.append(describe_class(home, node))
            described.add(id(getattr(module, each)))
        elif isinstance(node, ast.FunctionDef):
            others[call(node, each)] = one_line(ast.get_docstring(node))
        else:
            others[each] = node if isinstance(node, str) else ""
    lists = [
        describe_list(title, importlib.import_module(f"lightron_core.{path}"))
        for title, path in LISTS.get(name, {}).items()
    ]
    return [f"## {READERS[name]}\n\nFrom `{name}`:\n\n{as_list(others)}", *lists, *classes]


def api_reference() -> str:
    anchors = (title.lower().replace(",", "").replace("'", "") for title in READERS.values())
    contents = "".join(
        f"- [{title}](#{anchor.replace(' ', '-')})\n"
        for title, anchor in zip(READERS.values(), anchors, strict=True)
    )
    described: set[int] = set()
    sections = (part for name in READERS for part in section(name, described))
    return "\n".join([INTRODUCTION, contents, *sections])
