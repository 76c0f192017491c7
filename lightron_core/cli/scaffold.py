"""`lightron new-plugin`."""

import re
from pathlib import Path
from string import Template

from lightron_core.errors import LightronError
from lightron_core.version import API_VERSION


def write_plugin(name: str, parent: Path, kind: str = "plugin") -> Path:
    from lightron_core.cli.listing import REGISTRIES

    if not re.fullmatch(r"[a-z][a-z0-9]*([-_][a-z0-9]+)*", name):
        raise LightronError(f"{name!r} cannot name a plugin. Use small letters, digits and dashes.")
    if name in (*REGISTRIES[kind].installed(), "core", "plugins"):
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
        "group": REGISTRIES[kind].group,
        "kind": kind,
        "choice": f'{{"{name}": {{"size": 2}}}}' if kind == "plugin" else f'"{name}"',
        "api": API_VERSION,
    }
    files = {"pyproject": "pyproject.toml", kind: f"{module}.py", "test": f"test_{module}.py"}
    folder.mkdir(parents=True)
    for template, file in files.items():
        text = (Path(__file__).parent / "templates" / f"{template}.template").read_text()
        (folder / file).write_text(Template(text).substitute(values))
    return folder
