"""Describes the installed components."""

import inspect
import json
from typing import Any

from lightron_core.api import Console, LightronError, Registry
from lightron_core.api.parallel import Plugin
from lightron_core.api.tools import KINDS, hooks_of

_TRAITS = {
    "inexact": "is inexact",
    "reads_betas": "reads training.betas and training.eps",
}


def describe_plugins() -> list[dict[str, Any]]:
    return [
        _describe(registry, name)
        for registry in KINDS.values()
        for name in sorted(registry.installed())
    ]


def _describe(registry: Registry[Any], name: str) -> dict[str, Any]:
    """A broken one is listed with its error. All kinds have the same keys."""
    entry = registry.installed()[name][0]
    package, version = (entry.dist.name, entry.dist.version) if entry.dist else (entry.module, "")
    facts = {"name": name, "kind": registry.noun, "package": package, "version": version}
    try:
        component = registry.find(name).component
    except LightronError as error:
        return facts | {"error": str(error)}
    options = component.options_model.model_json_schema().get("properties", {})
    order = {key: list(getattr(component, key, ())) for key in ("does", "follows", "excludes")}
    own_traits = [text for key, text in _TRAITS.items() if getattr(component, key, False)]
    if getattr(component, "documents_per_example", 1) == 2:
        own_traits.append("learns from pairs")
    return facts | {
        "summary": (inspect.getdoc(component) or "").partition("\n")[0],
        "hooks": hooks_of(component) if issubclass(component, Plugin) else [],
        "options": {
            key: {"default": option.get("default"), "help": option.get("description", "")}
            for key, option in options.items()
        },
        **order,
        "traits": order["does"] + own_traits,
        "inexact": getattr(component, "inexact", False),
    }


def show_plugins(as_json: bool) -> None:
    plugins = describe_plugins()
    console = Console()
    if as_json:
        print(json.dumps(plugins, indent=2))
        return
    for plugin in plugins:
        origin = f"  {plugin['kind']}, from {plugin['package']} {plugin['version']}"
        console.say((plugin["name"], "bold cyan"), (origin, "dim"))
        if "error" in plugin:
            console.say((f"  broken: {plugin['error']}", "red"))
            continue
        options = plugin["options"].items()
        lines = {
            "hooks": plugin["hooks"],
            "options": [f"{key}: {json.dumps(each['default'])}" for key, each in options],
            "traits": plugin["traits"],
            "follows": [f"whatever {trait}" for trait in plugin["follows"]],
            "excludes": [f"whatever {trait}" for trait in plugin["excludes"]],
        }
        console.say(f"  {plugin['summary']}", indent=2)
        for label, items in lines.items():
            if items:
                console.say((f"  {label:<10}", "dim"), ", ".join(items), indent=12)
