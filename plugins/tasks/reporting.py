"""What a step of rollouts leaves: its metrics, its file, and an answer for the console."""

import base64
import json
import math
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from textwrap import indent
from typing import Any

import numpy as np

from lightron_core.api import LightronError
from lightron_core.api.family import NO_TARGET
from lightron_plugins.tasks.advantages import are_equal, deviations
from lightron_plugins.tasks.episodes import Episode
from lightron_plugins.tasks.rewards import Scores

Line = dict[str, Any]
_SHOWN_CHARACTERS = 400


def of_updates(lines: list[Line], passes: int, seconds: float) -> Line:
    """Means over a step's updates. Only the first has the weights that the answers came from."""
    line: Line = {}
    for name, value in (pair for each in lines for pair in each.items()):
        is_mean = isinstance(value, float) and name not in ("lr", "logprob_gap")
        line.setdefault(name, fmean(each.get(name, 0) for each in lines) if is_mean else value)
    inputs = sum(each["tokens_per_second"] * each["step_time"] for each in lines)
    line["tokens"] = sum(each["tokens"] for each in lines[: len(lines) // passes or 1])
    line["peak_memory"] = lines[-1]["peak_memory"]
    return line | {"step_time": seconds, "tokens_per_second": inputs / seconds}


def of_episodes(episodes: Sequence[Episode], scores: Scores, group_size: int) -> Line:
    judged = [total for total in scores.totals if not math.isnan(total)]
    line: Line = {"reward": fmean(judged)} if scores.by_name and judged else {}
    if scores.by_name and group_size > 1:
        groups = np.reshape(scores.totals, (-1, group_size))
        line["reward_std"] = float(deviations(groups).mean())
        line["equal_groups_share"] = float(are_equal(groups).mean())
    for name, values in scores.by_name.items() if len(scores.by_name) > 1 else ():
        if given := [value for value in values if value is not None]:
            line[f"reward/{name}"] = fmean(given)
    line |= {f"logged/{name}": fmean(values) for name, values in scores.metrics.items()}
    line["answer_length"] = fmean(episode.own_tokens for episode in episodes)
    line["truncated_share"] = fmean(episode.is_truncated for episode in episodes)
    # A sampled token's surprise has the entropy as its mean, for a sampler that tells no more.
    surprises = (-p for episode in episodes for p in episode.logprobs if p is not None)
    line["entropy"] = fmean([x for episode in episodes for x in episode.entropies] or surprises)
    if any(episode.turns > 1 for episode in episodes):
        line["turns"] = fmean(episode.turns for episode in episodes)
    return line


def shown(episode: Episode, scores: Scores) -> str:
    """Each line of it is marked, so that a model's text cannot pass for the run's own."""
    text = episode.text or " ".join(map(str, episode.ids))
    text = text if len(text) <= _SHOWN_CHARACTERS else f"{text[:_SHOWN_CHARACTERS]}..."
    is_judged = scores.by_name and not math.isnan(scores.totals[0])
    reward = f", with the reward {scores.totals[0]:.3g}" if is_judged else ""
    return f"an answer to {episode.prompt.place}{reward}:\n{indent(text, '  | ', lambda _: True)}"


def without_targets(example: Line) -> Line:
    return example | {"labels": [NO_TARGET] * len(example["labels"])}


def _as_data_url(content: bytes | None) -> str:
    return f"data:image/*;base64,{base64.b64encode(content or b'').decode()}"


def write(
    path: Path, examples: list[Line], episodes: list[Episode], scores: Scores, kept: list[bool]
) -> None:
    """An answer that was left out has no targets, so training on the file repeats the step."""
    lines = []
    for number, (example, episode) in enumerate(zip(examples, episodes, strict=True)):
        logged = {name: each[number] for name, each in scores.columns.items() if each[number:]}
        about: Line = {
            "source": episode.prompt.place,
            **({"answer": episode.text} if episode.text else {}),
        }
        if pictures := episode.prompt.attachments.values():
            about["images"] = [each.file or _as_data_url(each.content) for each in pictures]
        example = example if kept[number] else without_targets(example)
        lines.append(json.dumps(logged | example | about, default=str) + "\n")
    try:
        path.parent.mkdir(exist_ok=True)
        (unfinished := path.with_name(f".{path.name}")).write_text("".join(lines))
        unfinished.replace(path)
    except OSError as error:
        raise LightronError(f"output_dir: {path} cannot be written: {error.strerror}.") from None
