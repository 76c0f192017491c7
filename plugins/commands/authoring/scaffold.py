"""Writes an installable package with one component and its test."""

import re
from pathlib import Path
from string import Template

from lightron_core.api import API_VERSION, LightronError, suggest
from lightron_core.api.tools import KINDS

_CHECKED_WITH = {  # the arguments of each kind's check, beyond its name
    "plugin": '{"$name": {"size": 2}}',
    "source": '{"name": "$name:40"}',
    "form": '"$name", [{"word": word, "meaning": word * 2} for word in "abcdefgh"]',
    "reporter": '"$name", tmp_path',
    "format": '"$name", {"base_model": "openai-community/gpt2", "data": "a.jsonl"}',
    "command": '"$name", "--help"',
}


def write_plugin(name: str, parent: Path, kind: str = "plugin") -> Path:

    if kind not in KINDS:
        raise LightronError(f"--kind: found {kind!r}. {suggest(kind, KINDS)}")
    if not re.fullmatch(r"[a-z][a-z0-9]*([-_][a-z0-9]+)*", name):
        raise LightronError(f"{name!r} cannot name a plugin. Use small letters, digits and dashes.")
    if name in (*KINDS[kind].installed(), "core", "plugins"):
        raise LightronError(f"the name {name} is taken. Choose another.")
    words = re.split("[-_]", name)
    module = "_".join(["lightron", *words])
    folder = parent / f"lightron-{name}"
    if folder.exists():
        raise LightronError(f"{folder} exists already.")
    values = {
        "name": name,
        "module": module,
        "Class": f"{''.join(map(str.title, words))}{kind.title()}",
        "group": KINDS[kind].group,
        "kind": kind,
        "arguments": Template(_CHECKED_WITH.get(kind, '"$name"')).substitute(name=name),
        "api": API_VERSION,
    }
    files = {"pyproject": "pyproject.toml", kind: f"{module}.py", "test": f"test_{module}.py"}
    folder.mkdir(parents=True)
    for template, file in files.items():
        text = (Path(__file__).parent / "templates" / f"{template}.template").read_text()
        (folder / file).write_text(Template(text).substitute(values))
    return folder
