"""Data, pretrained weights and checkpoints at s3:// URLs."""

import gzip
import os
import random
import shutil
import threading
import time

import numpy as np
import pyarrow.json
import pyarrow.parquet
import pytest
import torch
from helpers import (
    load_reference,
    losses,
    metrics,
    random_data,
    save_reference,
    stack,
    stored,
    train_until_killed,
    wait_for,
)
from rl import rl_config
from rows import first_rows, wide_corpus
from s3 import Moto, SeaweedFs, serving

from lightron_core import Engine, LightronError, load_config, remote
from lightron_core.checkpoint.folder import CheckpointFolder
from lightron_core.checkpoint.locations import ObjectStore
from lightron_core.run import loop
from lightron_core.run.launch import RankFailure
from lightron_core.testing import run_ranks, tiny_config, train

RUN = "s3://bucket/runs/a"


@pytest.fixture
def s3(tmp_path, monkeypatch):
    with serving(Moto, tmp_path, monkeypatch) as server:
        yield server


def steps(run=RUN):
    return [each.stated_step for each in CheckpointFolder(remote.as_path(run)).newest_first()]


def on_machines_of_their_own(world, config, folder):
    """No rank sees another's files, or its own from the last time."""
    shutil.rmtree(cache := folder / f"cache-{world.rank}", ignore_errors=True)
    os.environ["LIGHTRON_CACHE"], world.node = str(cache), str(world.rank)
    return loop.train(world, config)


@pytest.mark.long
def test_a_run_needs_no_shared_file_system(s3, tmp_path, lightron):
    base = tiny_config(tmp_path, [], "llama", checkpoint={"interval": 1, "keep": 2})
    save_reference(base.model.config, tmp_path / "model")
    train(local := base.changed(model={"name": str(tmp_path / "model"), "config": {}}))
    s3.files.put(str(tmp_path / "model"), "bucket/model", recursive=True)
    s3.files.put(local.dataset.name, "bucket/data/train.jsonl")
    config = local.changed(
        output_dir=RUN, model={"name": "s3://bucket/model"}, dataset={"name": "s3://bucket/data"}
    )
    for text, ranks, last in (("fsdp2", 2, 2), ("tp, trace", 3, 4)):
        leg = config.changed(plugins=stack(text), training={"total_steps": last})
        run_ranks(on_machines_of_their_own, ranks, leg, tmp_path)
    assert losses(config) == pytest.approx(losses(local), rel=1e-9) and steps() == [4, 3]
    assert {name.split("/")[4] for name in s3.files.find(f"{RUN}/checkpoints")} == {
        "step-3",
        "step-4",
    }
    for name, run in (("ours", RUN), ("expected", local.output_dir)):
        lightron("export", run, name)
    torch.testing.assert_close(
        *(load_reference(tmp_path / n).state_dict() for n in ("ours", "expected"))
    )

    lightron("branch", f"{RUN}/checkpoints/step-3", "s3://bucket/runs/b", "plugins=[]")
    train(branch := load_config("s3://bucket/runs/b/config.yaml"))
    assert losses(branch) == pytest.approx(losses(local), rel=1e-9)
    assert "plugins" in lightron("compare", RUN, "s3://bucket/runs/b")
    with Engine(base.changed(output_dir=tmp_path / "c", model={"name": RUN})) as engine:
        weight = dict(engine.weights())[name := "model.norm.weight"]
    assert torch.equal(weight, stored(config.output_dir)[f"weights/{name}"])


@pytest.mark.long_after_first
@pytest.mark.parametrize("streaming", [False, True])
def test_remote_data_reads_like_local_data(s3, tmp_path, streaming):
    (folder := tmp_path / "data").mkdir()
    random_data(lines := folder / "a.jsonl", 80, padding=10_000)
    (folder / "b.jsonl.gz").write_bytes(gzip.compress(lines.read_bytes()))
    pyarrow.parquet.write_table(pyarrow.json.read_json(lines), folder / "c.parquet", 30)
    np.save(folder / "d.npy", np.arange(2000))
    s3.files.put(str(folder), "bucket/data", recursive=True)
    for name in ("", "/*.jsonl*", "/d.npy"):
        found, expected = (
            first_rows(wide_corpus(name=f"{root}{name}", packing="concat", streaming=streaming), 12)
            for root in ("s3://bucket/data", folder)
        )
        assert found == expected
    for name in ("s3://bucket/nothing.jsonl", "s3://no-bucket/a.jsonl"):
        with pytest.raises(LightronError, match=f"dataset.name: there is no file {name}"):
            wide_corpus(name=name, streaming=streaming)


@pytest.mark.long
def test_only_a_whole_and_sound_checkpoint_counts(s3, tmp_path, monkeypatch):
    config = tiny_config(tmp_path, [], "llama", output_dir=RUN, checkpoint={"interval": 1})
    train(config.changed(training={"total_steps": 2}))

    def fail(store, step):
        raise OSError(5, "the store is away")

    with monkeypatch.context() as patch, Engine(config) as engine:
        patch.setattr(ObjectStore, "publish", fail)
        engine.train_step()
        with pytest.raises(LightronError, match="Earlier checkpoints are untouched"):
            engine.save()
    assert steps() == [2, 1] and s3.files.exists(f"{RUN}/checkpoints/step-3/__0_0.distcp")
    s3.files.pipe_file(f"{RUN}/checkpoints/step-2/__0_0.distcp", b"damaged")
    train(config)
    train(unbroken := config.changed(output_dir=tmp_path / "unbroken"))
    assert losses(config) == losses(unbroken) and steps() == [4, 3, 2]
    assert s3.files.cat_file(f"{RUN}/checkpoints/damaged-step-2/__0_0.distcp") == b"damaged"


def test_a_job_whose_folder_was_taken_over_writes_nothing(s3, tmp_path):
    with Engine(tiny_config(tmp_path, [], "llama", output_dir=RUN)) as engine:
        engine.train_step()
        engine.save()
        engine.train_step()
        s3.files.pipe_file(f"{RUN}/.owner", b"another")
        with pytest.raises(LightronError, match="another job has taken over"):
            engine.save()
    assert steps() == [1]


def test_a_request_is_retried_until_the_time_is_up(tmp_path, monkeypatch):
    from fsspec.implementations.local import LocalFileSystem

    (tmp_path / "a").write_bytes(b"content")
    failures, read = [ConnectionError("refused")] * 2, LocalFileSystem.cat_file

    def flaky(*arguments, **named):
        if failures:
            raise failures.pop()
        return read(*arguments, **named)

    monkeypatch.setattr(LocalFileSystem, "cat_file", flaky)
    path = remote.as_path(f"file://{tmp_path}/a")
    assert path.open("rb").read() == b"content"
    monkeypatch.setenv("LIGHTRON_RETRY_SECONDS", "0.2")
    failures += [ConnectionError("refused")] * 9
    with pytest.raises(OSError, match="refused"):
        path.read_bytes()


def test_an_upload_that_fails_after_an_hour_is_retried(monkeypatch):
    clock, failures = [0], [ConnectionError("reset")]

    def upload():
        clock[0] += 3600
        if failures:
            raise failures.pop()
        return "done"

    monkeypatch.setattr(remote.time, "monotonic", lambda: clock[0])
    assert remote.retried(upload, lambda error: True) == "done"


@pytest.mark.slow
def test_soak_a_campaign_survives_fifty_kills_and_an_outage(tmp_path, monkeypatch):
    """It takes SeaweedFS if `weed` is installed, and else moto."""
    kind = SeaweedFs if shutil.which("weed") else Moto
    with serving(kind, tmp_path, monkeypatch) as server:
        server.files.put(random_data(tmp_path / "a.jsonl", 2600, padding=10_000), "bucket/a.jsonl")
        longer = {"global_batch_size": 9, "seq_length": 31}
        config = tiny_config(
            tmp_path,
            stack("fsdp2 2"),
            "llama",
            model_config={"attention_dropout": 0.1},
            output_dir=RUN,
            optimizer="muon",
            dataset={"name": "s3://bucket/a.jsonl", "streaming": True},
            phases=[{"start": 30, "training": longer}],
            training={"total_steps": 10**5, "precision": "fp32"},
            checkpoint={"interval": 1},
        )
        rng, mid_upload, outage = random.Random(0), 0, []
        for kill in range(150):
            if kill >= 50 and steps()[0] > 40:  # a slow machine needs more to get past the phase
                break
            delay = 10**3 if kill == 25 else rng.uniform(0, 2)
            if kill == 25:
                threading.Thread(
                    target=cause_outage, args=[server, outage, tmp_path / "kill"]
                ).start()
            with pytest.raises(RankFailure, match="SIGKILL"):
                run_ranks(train_until_killed, 2, config, rng.randrange(2), delay, tmp_path / "kill")
            uploaded = {name.split("/")[4] for name in server.files.find(f"{RUN}/checkpoints")}
            mid_upload += len(uploaded) > len(steps())
        config = config.changed(training={"total_steps": steps()[0] + 2})
        unbroken = config.changed(output_dir=tmp_path / "unbroken", checkpoint={"interval": 10**5})
        train(config)
        train(unbroken)
        print(f"{kind.__name__}: {len(losses(config))} steps; {mid_upload} kills in mid-upload")
        assert mid_upload and outage == ["trained on"] and len(metrics(config)) > 40
        assert losses(config) == losses(unbroken)
        torch.testing.assert_close(
            stored(config.output_dir), stored(unbroken.output_dir), rtol=0, atol=0
        )


def cause_outage(server, outcome, kill_file):
    """Takes the store away from a running job, which must go on afterwards without a restart."""

    def wait_for_two_steps():
        goal = steps()[0] + 2
        wait_for(lambda: steps()[0] >= goal)

    try:
        wait_for_two_steps()
        server.stop()
        time.sleep(20)
        server.start()
        wait_for_two_steps()
        outcome.append("trained on")
    finally:
        kill_file.touch()


def test_rollouts_reach_the_store(s3, tmp_path):
    train(local := rl_config(tmp_path))
    for last in (2, 3):
        train(local.changed(output_dir=RUN, training={"total_steps": last}))
    uploaded = {
        path.split("/")[-1]: content for path, content in s3.files.cat(f"{RUN}/rollouts/*").items()
    }
    assert uploaded == {
        path.name: path.read_bytes() for path in local.output_dir.glob("rollouts/*")
    }
    assert len(uploaded) == 3
