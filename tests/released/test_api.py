"""What a release made public keeps its name, and takes every call that it took then."""

import json
from pathlib import Path

import pytest
from surface import surface

from lightron_core.testing import make_trainer, run_ranks, tiny_config

POSITIONAL = "POSITIONAL_OR_KEYWORD"
# Made on demand, so they show only on an instance.
DYNAMIC = {"lightron_core.Step.expert_counts"}


def takes_the_same_calls(old, new):
    in_order = [[name for name, kind, _ in each if kind == POSITIONAL] for each in (old, new)]
    defaults = {name: default for name, _, default in new}
    known = {name for name, _, _ in old}
    return (
        in_order[1][: len(in_order[0])] == in_order[0]
        and all(name in defaults and default in (None, defaults[name]) for name, _, default in old)
        and all(name in known or default or "VAR" in kind for name, kind, default in new)
    )


@pytest.mark.parametrize("release", ["api_1.json", "api_2.json"])
def test_every_released_name_and_signature_holds(release):
    released, today = json.loads(Path(__file__).with_name(release).read_text()), surface()
    assert [name for name in released if name not in {*today, *DYNAMIC}] == []
    signatures = {name: old for name, old in released.items() if old}
    assert [
        n for n, old in signatures.items() if not takes_the_same_calls(old, today[n] or [])
    ] == []


@pytest.mark.parametrize(
    ("new", "holds"),
    [
        ([["a", POSITIONAL, None], ["b", POSITIONAL, "1"], ["c", POSITIONAL, "2"]], True),
        ([["a", POSITIONAL, None], ["b", POSITIONAL, "1"], ["c", POSITIONAL, None]], False),
        ([["b", POSITIONAL, "1"], ["a", POSITIONAL, None]], False),
        ([["a", POSITIONAL, None], ["b", POSITIONAL, "3"]], False),
    ],
)
def test_what_counts_as_a_break(new, holds):
    assert takes_the_same_calls([["a", POSITIONAL, None], ["b", POSITIONAL, "1"]], new) == holds


def a_step_as_release_1_made_it(world, config):
    trainer = make_trainer(world, config)
    row = {"input_ids": [1, 2, 3], "targets": [2, 3, 4], "positions": [0, 1, 2]}
    step = trainer.start_step(1, [[row]], training=True)
    trainer.run_passes(step)
    totals = trainer.totals(step)
    trainer.update(step, totals)
    return step.expert_counts.sum(1).tolist(), totals.expert_counts.sum(1).tolist()


def test_a_steps_expert_counts_keep_their_name(tmp_path):
    [counts] = run_ranks(a_step_as_release_1_made_it, 1, tiny_config(tmp_path, []))
    assert counts == ([6, 0, 6], [6, 0, 6])
