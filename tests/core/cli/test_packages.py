"""Plugins from other packages: installed as distributions, and found by their entry points."""

import importlib
import runpy
import shutil
import sys

import pytest
import torch
from helpers import ROOT, check_stack, console_of, metrics, run, stack, stored

from lightron_core import LightronError
from lightron_core.api.tools import KINDS
from lightron_core.checkpoint.storage import WEIGHTS
from lightron_core.testing import (
    assert_equal_to_one_process,
    check_family,
    check_objective,
    check_optimizer,
    check_plugin,
    tiny_config,
    train,
    verify,
)
from lightron_plugins.commands.authoring.listing import describe_plugins
from lightron_plugins.commands.authoring.scaffold import write_plugin

EXAMPLES = {
    "allgather-cp": {"size": 2},
    "zero1": {"size": 2},
    "compress": {},
    "diloco": {"size": 2, "every": 2},
}
REFUSED_WITH = {
    "allgather-cp": ["cp-ring", "mtp"],
    "zero1": ["fsdp2"],
    "compress": [],
    "diloco": [],
}
OTHER_KINDS = [
    (check_family, "exaone4"),
    (check_objective, "label-smoothing"),
    (check_optimizer, "ademamix"),
]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packages")
    examples = shutil.copytree(ROOT / "docs/examples", folder / "examples")
    sources = [
        *(file.parent for file in examples.glob("*/pyproject.toml")),
        write_plugin("my-idea", folder),
        *(write_plugin(f"my-{kind}", folder, kind) for kind in KINDS if kind != "plugin"),
    ]
    offline = "--no-deps", "--no-build-isolation", "--no-index"
    result = run(
        sys.executable, "-m", "pip", "install", *offline, "--target", folder / "site", *sources
    )
    assert result.returncode == 0, result.stderr
    return folder / "site"


@pytest.fixture
def installed(site, monkeypatch):
    monkeypatch.syspath_prepend(site)
    yield site
    for file in site.glob("*.py"):  # other tests import the examples from their own folders
        sys.modules.pop(file.stem, None)


@pytest.mark.long
@pytest.mark.parametrize("text", ["allgather-cp 2, fsdp2 2", "zero1 2"])
def test_the_examples_equal_one_process(installed, tmp_path, text):
    assert_equal_to_one_process(tiny_config(tmp_path, stack(text)))


@pytest.mark.slow
@pytest.mark.parametrize("name", EXAMPLES)
def test_the_examples_conform_with_every_bundled_plugin(installed, name):
    refusals = check_plugin({name: EXAMPLES[name]})
    assert len(refusals) == len(REFUSED_WITH[name])
    assert all(
        other in refusal for other, refusal in zip(REFUSED_WITH[name], refusals, strict=True)
    )


def test_the_examples_of_other_kinds_work_together(installed, tmp_path):
    kinds = {"objective": "label-smoothing", "optimizer": "ademamix"}
    assert_equal_to_one_process(tiny_config(tmp_path, stack("tp 2"), "exaone4", **kinds))


@pytest.mark.slow
@pytest.mark.parametrize(("check", "name"), OTHER_KINDS)
def test_the_examples_of_other_kinds_conform_with_every_bundled_plugin(installed, check, name):
    assert all("has no experts" in refusal for refusal in check(name))


def test_a_new_family_objective_and_optimizer_work_together(installed, tmp_path):
    kinds = {"objective": "my-objective", "optimizer": "my-optimizer"}
    assert verify(tiny_config(tmp_path, stack("tp 2"), "my-family", **kinds)).equal
    listed = {each["name"]: each["kind"] for each in describe_plugins()}
    assert all(listed[f"my-{kind}"] == kind for kind in KINDS if kind != "plugin")


@pytest.mark.slow
def test_replicas_that_differ_resume_bit_for_bit_and_are_merged_elsewhere(installed, tmp_path):
    plugins = [{"diloco": {"size": 2, "every": 3}}]
    unbroken, resumed = (tiny_config(tmp_path / name, plugins) for name in "ab")
    for config in (unbroken, resumed.changed(training={"total_steps": 2}), resumed):
        train(config)
    first, second = stored(unbroken.output_dir), stored(resumed.output_dir)
    assert first.keys() == second.keys() and all(first[key].equal(second[key]) for key in first)
    key = f"{WEIGHTS}model.norm.weight"
    replicas = first[f"replicas/0/{key}"], first[f"replicas/1/{key}"]
    assert not torch.equal(*replicas) and first[key].equal(sum(replicas) / 2)
    alone = resumed.changed(plugins=[], training={"total_steps": 5})
    assert "go on from their merged weights" in console_of(alone)


@pytest.mark.long
def test_compression_is_declared_and_its_state_survives_a_resume(installed, tmp_path):
    unbroken, resumed = (tiny_config(tmp_path / name, stack("ddp 2, compress")) for name in "ab")
    verdict = verify(unbroken)
    assert verdict.equal and "compress is inexact" in str(verdict)
    assert 1e-5 < verdict.distance < 0.1 and "Equal" not in str(verdict)
    for config in (unbroken, resumed.changed(training={"total_steps": 2}), resumed):
        train(config)
    first, second = stored(unbroken.output_dir), stored(resumed.output_dir)
    assert first["ranks/1/compress/1"].any() and all(first[key].equal(second[key]) for key in first)
    assert (
        train(resumed.changed(plugins=stack("compress, ddp 3"), training={"total_steps": 5})) == 0
    )


def test_a_new_plugin_installs_and_trains(installed, tmp_path):
    train(config := tiny_config(tmp_path, ["my-idea"]), 2)
    assert metrics(config)[0]["micro_batches"] == 2
    [listed] = [plugin for plugin in describe_plugins() if plugin["name"] == "my-idea"]
    assert (listed["package"], listed["hooks"]) == ("lightron-my-idea", ["build_mesh"])
    assert listed["options"]["report"]["default"] is True


@pytest.mark.long_after_first
@pytest.mark.parametrize(
    "name", ["source", "form", "kernel", "sampler", "task", "reporter", "format", "command"]
)
def test_a_new_component_passes_its_check(installed, tmp_path, name):
    test = installed.parent / f"lightron-my-{name}/test_lightron_my_{name}.py"
    runpy.run_path(str(test))["test_it_conforms"](tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["idea", "family", "objective", "optimizer", "source"])
def test_a_new_plugins_own_tests_pass(installed, monkeypatch, name):
    monkeypatch.setenv("PYTHONPATH", str(installed))
    result = run(sys.executable, "-m", "pytest", cwd=installed.parent / f"lightron-my-{name}")
    assert "1 passed" in result.stdout, result.stdout


def test_a_broken_package_is_named_and_harms_only_who_uses_it(tmp_path, monkeypatch):
    (info := tmp_path / "rival-2.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: rival\nVersion: 2.0\n")
    (info / "entry_points.txt").write_text("[lightron.plugins]\nbroken = rival:A\ntp = rival:B\n")
    (tmp_path / "rival.py").write_text("raise RuntimeError('no luck')")
    monkeypatch.syspath_prepend(tmp_path)
    importlib.invalidate_caches()
    assert check_stack(tiny_config(tmp_path, ["ddp"]), 2).ctx.mesh.size == 2
    with pytest.raises(LightronError, match=r"rival 2\.0 fails on import: RuntimeError: no luck"):
        check_stack(tiny_config(tmp_path, ["broken"]), 1)
    with pytest.raises(LightronError, match=r"rival 2\.0 .* and lightron .* both claim"):
        check_stack(tiny_config(tmp_path, ["tp"]), 2)
    assert [plugin["name"] for plugin in describe_plugins() if "error" in plugin] == [
        "broken",
        "tp",
    ]
