"""Signals, crashes, hangs and restarts, on real processes."""

import os
import random
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
from filelock import FileLock
from helpers import (
    LIGHTRON,
    TORCHRUN,
    checkpoints,
    fault,
    kill_tree,
    losses,
    metrics,
    quick_only,
    run,
    stack,
    started,
    train_until_killed,
    wait_for,
    write_config,
)

from lightron_core import LightronError, Plugin, hookimpl
from lightron_core.run import checks, loop
from lightron_core.testing import RankFailure, run_ranks, tiny_config, train

RUNNER = ["-m", "lightron_core", "--config"]


def test_signals_but_a_second_ctrl_c_finish_the_step_and_save(tmp_path):
    config = tiny_config(tmp_path, ["ddp", fault("stop", 2)])
    assert train(config, 2) == 128 + signal.SIGTERM
    assert checkpoints(config) == ["step-2"] and len(metrics(config)) == 2


@pytest.mark.long_after_first
@pytest.mark.parametrize(
    ("text", "kind", "message"),
    quick_only(
        [
            ("ddp", "stop-twice", "interrupted"),
            ("pp", "raise", r"(?s)^rank 1 failed:.*ZeroDivisionError: the planted error"),
            ("shm, fsdp2", "kill", "^rank 1 was ended by SIGKILL"),
            (
                "tp",
                "sleep",
                r"(?s)rank 0, 2 waits in all_reduce on tp \(activation\).*rank 1 never came: it "
                r"is in strike",
            ),
            ("shm, ddp", "freeze", "rank 1 never came: it does not answer"),
        ],
        0,
        1,
        2,
        3,
    ),
)
def test_one_ranks_fault_ends_all_with_its_own_message(tmp_path, text, kind, message):
    timeout = {"hang_timeout": 5} if kind in ("sleep", "freeze") else {}
    config = tiny_config(tmp_path, [*stack(text), fault(kind, 2)], training=timeout)
    with pytest.raises(RankFailure, match=message):
        train(config, 3)
    assert checkpoints(config) == []
    sound = config.changed(plugins=stack(text), training={"hang_timeout": 120})
    assert train(sound, 3) == 0  # the dead job's lock is no obstacle


class StuckDevice(Plugin):
    """As on GPUs, where hosts leave a stuck collective at once and block somewhere later."""

    @hookimpl(wrapper=True)
    def schedule_step(self, ctx):
        ctx.awaits_device = True
        time.sleep(100)
        return (yield)


def test_a_hang_is_reported_although_no_host_is_in_a_collective(tmp_path):
    config = tiny_config(tmp_path, ["ddp", f"{__file__}:StuckDevice"], training={"hang_timeout": 2})
    with pytest.raises(RankFailure, match=r"rank 0, 1 last started all_reduce .* in schedule_step"):
        train(config, 2)


class NeverArrives(Plugin):
    @hookimpl
    def wrap_model(self, ctx):
        if ctx.mesh.rank == 1:
            time.sleep(100)


class WaitsInAnotherGroup(Plugin):
    @hookimpl
    def wrap_model(self, ctx):
        self.groups = [ctx.mesh.group(ctx.mesh.axes["ddp"], tag=tag) for tag in ("a", "b")]

    @hookimpl(wrapper=True)
    def schedule_step(self, ctx):
        self.groups[ctx.mesh.rank].all_reduce(torch.ones(1), "statistics").wait()
        return (yield)


@pytest.mark.long_after_first
@pytest.mark.parametrize(
    ("plugin", "report"),
    [
        ("NeverArrives", r"rank 0 waits in set-up.*rank 1 never came: it is in wrap_model"),
        ("WaitsInAnotherGroup", r"rank 0 waits in all_reduce on ddp \[a\].*rank 1 .* ddp \[b\]"),
    ],
)
def test_hangs_before_the_first_step_ends_are_reported(tmp_path, plugin, report):
    config = tiny_config(tmp_path, ["ddp", f"{__file__}:{plugin}"], training={"hang_timeout": 5})
    with pytest.raises(RankFailure, match=f"(?s){report}"):
        train(config, 2)


@pytest.mark.long
def test_a_rank_that_is_never_started_is_named(tmp_path):
    path = write_config(
        tiny_config(tmp_path, ["ddp"], training={"hang_timeout": 2}), tmp_path / "c"
    )
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    job = {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    result = run(sys.executable, *RUNNER, path, env=os.environ | job)
    assert result.returncode == 1 and "rank 1 never came in 2 s of set-up" in result.stderr


def train_with_slow_data(world, config):
    from lightron_core.run import reading

    corpus = reading.Corpus
    reading.Corpus = lambda *arguments: time.sleep(8 * world.rank) or corpus(*arguments)
    return loop.train(world, config)


@pytest.mark.long
def test_slow_data_preparation_is_no_hang(tmp_path):
    config = tiny_config(tmp_path, ["ddp"], training={"hang_timeout": 6})
    assert run_ranks(train_with_slow_data, 2, config) == [0, 0]


def train_on_a_slow_disk(world, config, seconds_a_piece):
    from lightron_core.checkpoint.storage import _SavePlanner

    resolve = _SavePlanner.resolve_data

    def write_slowly(*arguments):
        time.sleep(seconds_a_piece * world.rank)
        return resolve(*arguments)

    _SavePlanner.resolve_data = write_slowly
    return loop.train(world, config)


@pytest.mark.slow
def test_a_stuck_save_is_a_hang_and_a_slow_one_is_not(tmp_path):
    config = tiny_config(tmp_path, ["ddp"], "llama", training={"hang_timeout": 5})
    with pytest.raises(RankFailure, match="rank 1 is saving a checkpoint: it is in write_slowly"):
        run_ranks(train_on_a_slow_disk, 2, config, 1000)
    assert run_ranks(train_on_a_slow_disk, 2, config, 0.2) == [0, 0]  # over 40 pieces a rank
    assert checkpoints(config) == ["step-4"]


@pytest.mark.long
def test_a_step_that_is_not_finite_is_skipped_on_all_ranks(tmp_path):
    config = tiny_config(tmp_path, ["ddp", fault("nan", 2, 3)], checkpoint={"interval": 1})
    assert train(config, 2) == 0
    assert [(line["loss"] is None, "skipped" in line) for line in metrics(config)] == [
        (skip, skip) for skip in (False, True, True, False)
    ]
    assert checkpoints(config) == ["step-1", "step-4"]
    strict = config.changed(output_dir=tmp_path / "strict", training={"max_skipped_steps": 2})
    with pytest.raises(LightronError, match=r"not finite in 2 steps in a row"):
        train(strict, 2)
    assert checkpoints(strict) == ["step-1"]


def train_unlike(world, config, what):
    if world.rank == 1 and what == "config":
        config = config.changed(training={"learning_rate": 0.5})
    if world.rank == 1 and what == "code":
        checks.__version__ = "0.0.1"
    if what == "folder":
        (own := Path(f"{config.dataset.name}.{world.rank}")).mkdir()
        os.chdir(own)
    return loop.train(world, config)


@pytest.mark.long_after_first
@pytest.mark.parametrize(
    ("what", "message"),
    [
        ("config", "training.learning_rate: 0.01 on rank 0, 0.5 on rank 1"),
        ("code", "different code:\n  lightron: "),
        ("folder", "rank 1 does not see what rank 0 writes"),
    ],
)
def test_ranks_that_differ_are_caught_at_start_up(tmp_path, what, message):
    with pytest.raises(LightronError, match=message):
        run_ranks(train_unlike, 2, tiny_config(tmp_path, ["ddp"], output_dir="run"), what)


def test_two_live_jobs_cannot_share_a_folder(tmp_path):
    config = tiny_config(tmp_path, [])
    with FileLock(config.output_dir / ".lock"), pytest.raises(LightronError, match="another job"):
        train(config)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.long
@pytest.mark.parametrize("sent", quick_only([signal.SIGINT, signal.SIGTERM, signal.SIGKILL], 0))
def test_the_launcher_leaves_no_process_and_no_shared_memory(tmp_path, sent):
    config = tiny_config(
        tmp_path, stack("shm, ddp"), training={"total_steps": 10**6}, checkpoint={"interval": 10**6}
    )
    command = LIGHTRON, "train", write_config(config, tmp_path / "c.yaml"), "--ranks", 2
    with started(*command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as launcher:
        log = config.output_dir / "metrics.jsonl"
        wait_for(lambda: log.exists() and log.stat().st_size)
        family = launcher.children(recursive=True)
        assert not [
            m.path for p in family for m in p.memory_maps() if m.path.startswith("/dev/shm")
        ]
        os.killpg(launcher.pid, sent)  # as a terminal does
        assert "Traceback" not in (shown := launcher.communicate(timeout=120)[0])
        wait_for(lambda: all(map(has_ended, family)))
    if sent != signal.SIGKILL:
        assert launcher.returncode == 128 + sent and "Stopping after this step" in shown
        assert checkpoints(config) == [f"step-{len(metrics(config))}"]


@pytest.mark.slow
def test_torchrun_restarts_and_carries_on(tmp_path):
    plugins = ["fsdp2", fault("kill", 4, once=str(tmp_path / "killed"))]
    config = tiny_config(tmp_path, plugins, checkpoint={"interval": 2, "background": False})
    result = run(
        *TORCHRUN,
        "--standalone",
        "--nproc-per-node=2",
        "--max-restarts=1",
        *RUNNER,
        write_config(config, tmp_path / "c.yaml"),
    )
    assert result.returncode == 0 and "resuming after step 2" in result.stdout, result.stderr
    train(unbroken := config.changed(output_dir=tmp_path / "unbroken"), 2)
    assert losses(config) == losses(unbroken)


@pytest.mark.slow
def test_a_mistake_under_torchrun_is_shown_once(tmp_path):
    path = write_config(tiny_config(tmp_path, stack("tp 3")), tmp_path / "c.yaml")
    assert "\\x1b[2J" in run(sys.executable, *RUNNER, "\x1b[2J").stderr
    result = run(*TORCHRUN, "--standalone", "--nproc-per-node=2", *RUNNER, path)
    assert result.returncode and result.stderr.count("takes 3 ranks, but there are 2") == 1
    assert "lightron_core/" not in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("plugin", ["fsdp2", "auto"])
def test_two_nodes_with_their_own_caches_survive_the_loss_of_one(tmp_path, plugin):
    config = tiny_config(
        tmp_path, [plugin], "llama", training={"total_steps": 100}, checkpoint={"interval": 5}
    )
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def node(number):
        timing = f"is_host={int(number == 0)},last_call_timeout=8,keep_alive_interval=1"
        meeting = (
            "--rdzv-backend=c10d",
            f"--rdzv-endpoint=127.0.0.1:{port}",
            f"--rdzv-conf={timing}",
        )
        command = (
            *TORCHRUN,
            "--nnodes=1:2",
            "--max-restarts=5",
            *meeting,
            *RUNNER,
            write_config(config, tmp_path / f"{number}.yaml"),
        )
        with (tmp_path / f"{number}.log").open("a") as log:
            command = [str(word) for word in command]
            return started(
                *command,
                env=os.environ | {"LIGHTRON_CACHE": str(tmp_path / f"cache{number}")},
                stdout=os.dup(log.fileno()),
            )

    with node(0) as first, node(1) as second:
        wait_for(lambda: "step-5" in checkpoints(config))
        kill_tree(second)
        assert first.wait(240) == 0
    assert all((tmp_path / f"cache{number}/tokens").is_dir() for number in (0, 1))
    assert "1 rank on" in (tmp_path / "0.log").read_text()
    train(unbroken := config.changed(output_dir=tmp_path / "unbroken"), 1)
    assert losses(config) == pytest.approx(losses(unbroken), rel=1e-9)


@pytest.mark.slow
def test_soak_fifty_kills_end_with_the_unbroken_runs_losses(tmp_path):
    changes = {
        "training": {"total_steps": 10**5, "precision": "fp32"},
        "checkpoint": {"interval": 1},
    }
    config = tiny_config(
        tmp_path, stack("tp 2, shm, fsdp2 2"), model_config={"attention_dropout": 0.1}, **changes
    )
    rng, mid_save = random.Random(0), 0
    for kills in range(100):
        if kills >= 50 and len(metrics(config)) > 20:
            break
        longest = 2 + max(0, kills - 50)  # seconds; a busy machine needs more to take a step
        with pytest.raises(RankFailure, match="SIGKILL"):
            run_ranks(train_until_killed, 4, config, rng.randrange(4), rng.uniform(0, longest))
        mid_save += any(name.startswith(".unfinished") for name in checkpoints(config))
    config = config.changed(training={"total_steps": len(metrics(config)) + 2})
    unbroken = config.changed(output_dir=tmp_path / "unbroken", checkpoint={"interval": 10**5})
    for each in (config, unbroken):
        train(each)
    print(f"{len(losses(config))} steps; {mid_save} kills were in the middle of a save")
    assert mid_save and len(losses(config)) > 20 and losses(config) == losses(unbroken)
