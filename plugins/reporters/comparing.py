"""`lightron compare`: how runs' configs differ, where their losses stand, and their curves."""

import json
from pathlib import Path
from typing import Any

from lightron_core.api import Console, LightronError, as_path, nearest_path, read_yaml_file
from lightron_core.api.tools import read_metrics
from lightron_plugins.reporters.curve import Curve, Points, draw


def compare(runs: list[str], picture: Path) -> None:
    console = Console()
    configs = [_flat(_config_of(as_path(run))) for run in runs]
    curves = [Curve("loss", read_metrics(as_path(run))).series for run in runs]
    keys = dict.fromkeys(key for config in configs for key in config if key != "output_dir")
    rows = [[key, *(config.get(key, "-") for config in configs)] for key in keys]
    if differing := [row for row in rows if len(set(row[1:])) > 1]:
        console.table("Their configs differ in", ["key", *runs], differing)
    else:
        console.say("Their configs are the same.")
    results = [
        ["last loss", *(_at_step(each["loss"][-1:]) for each in curves)],
        ["last validation loss", *(_at_step(each["eval_loss"][-1:]) for each in curves)],
        ["best validation loss", *(_at_step(each["eval_loss"]) for each in curves)],
    ]
    console.table("Results", ["", *runs], results)
    series = {
        f"{run}: {key}": points
        for run, each in zip(runs, curves, strict=True)
        for key, points in each.items()
    }
    if any(series.values()):
        try:
            draw(picture, series)
        except OSError as error:
            raise LightronError(f"--out: {picture} cannot be written: {error.strerror}.") from None
        console.say(f"\nTheir curves are in {picture}.")


def _config_of(run: Path) -> dict[str, Any]:
    for name in ("resolved.yaml", "config.yaml"):  # a branch has the second until it is trained
        if (run / name).is_file():
            return dict(read_yaml_file(run / name).value or {})
    hint = "" if run.exists() else nearest_path(run)
    raise LightronError(f"{run} is no run folder: it has no resolved.yaml. {hint}".strip())


def _flat(value: Any, path: str = "") -> dict[str, str]:
    if isinstance(value, dict) and value:
        parts = [_flat(inner, f"{path}.{key}".lstrip(".")) for key, inner in value.items()]
    elif isinstance(value, list) and path != "plugins" and any(isinstance(v, dict) for v in value):
        parts = [_flat(inner, f"{path}[{number}]") for number, inner in enumerate(value)]
    elif value in (None, [], {}):
        parts = []
    else:
        return {path: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}
    return {key: text for part in parts for key, text in part.items()}


def _at_step(points: Points) -> str:
    """The lowest of them."""
    step, loss = min(points, key=lambda point: point[1], default=(0, None))
    return "-" if loss is None else f"{loss:.4f} at step {step:,}"
