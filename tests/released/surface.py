"""The public API as data. `python surface.py > api_N.json` records a release's."""

import dataclasses
import enum
import inspect
import json
import re

import pydantic
import torch
from typer.main import get_command

import lightron_core
import lightron_core.testing
from lightron_core import cli


def parameters(function):
    """Each parameter as [name, kind, default], where a default of None means that it has none."""
    return [
        [p.name, p.kind.name, None if p.default is p.empty else _shown(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]


def _shown(value):
    return re.sub(r" at 0x\w+", "", repr(value))


def members(kind):
    """The members that Lightron's own classes give `kind`, those set on an instance included."""
    found = {}
    for base in reversed(kind.__mro__):
        if not base.__module__.startswith("lightron"):
            continue
        targets = re.findall(
            r"^\s*((?:\(?self\.\w+,? ?)+)(?::[^=\n]+)?= ", inspect.getsource(base), re.M
        )
        names = re.findall(r"self\.(\w+)", " ".join(targets))
        found |= dict.fromkeys([*names, *vars(base).get("__annotations__", {})])
        for name in vars(base):
            value = getattr(base, name, None)
            found[name] = parameters(value) if inspect.isfunction(value) else None
    found = {name: value for name, value in found.items() if not name.startswith("_")}
    if not issubclass(kind, enum.Enum | pydantic.BaseModel | Exception):
        is_own = dataclasses.is_dataclass(kind) or kind.__init__ not in (
            object.__init__,
            torch.nn.Module.__init__,
        )
        found |= {"__init__": parameters(kind)} if is_own else {}
    return found


def surface():
    found = {}
    for module in (lightron_core, lightron_core.testing):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            found[path] = parameters(value) if inspect.isfunction(value) else None
            if inspect.isclass(value) and value.__module__.startswith("lightron"):
                found |= {f"{path}.{member}": each for member, each in members(value).items()}
    group = get_command(cli.app)
    for name in group.list_commands(None):
        command = group.get_command(None, name)
        found |= {f"lightron {name} {flag}": None for each in command.params for flag in each.opts}
    for section, schema in lightron_core.Config.model_json_schema()["$defs"].items():
        found |= {f"key {section}.{key}": None for key in schema["properties"]}
    return found


if __name__ == "__main__":
    lines = (
        f"{json.dumps(name)}: {json.dumps(value)}" for name, value in sorted(surface().items())
    )
    print("{\n" + ",\n".join(lines) + "\n}")
