"""`lightron submit` on a real Slurm, and the manifest for Kubernetes."""

import re
import shlex

import pytest
import yaml
from helpers import (
    LIGHTRON,
    ROOT,
    checkpoints,
    fault,
    losses,
    metrics,
    run,
    wait_for,
    write_config,
)
from kubeflow_trainer_api.models import (
    IoK8sApimachineryPkgApisMetaV1ObjectMeta,
    JobsetV1alpha2JobSetSpec,
)
from slurm import cluster
from torch.distributed.run import parse_args

from lightron_core import load_config
from lightron_core.testing import tiny_config, train
from lightron_plugins.commands.submit import slurm

ENDLESS = {"total_steps": 10**6, "learning_rate": 1e-4}


def submitted(nodes, config, *flags):
    path = write_config(config, config.output_dir.parent / "it's a run.yaml")
    done = run(LIGHTRON, "submit", path, "--nodes", 2, *flags, env=nodes.env)
    assert done.returncode == 0, done.stderr
    return re.search(r"job (\d+)", done.stdout)[1]


def log_of(config, job):
    log = config.output_dir / f"slurm/{job}.log"
    return log.read_text() if log.exists() else ""


@pytest.mark.slow
def test_a_job_outlives_its_time_limit_and_a_node_and_saves_when_cancelled(tmp_path):
    plugins = [{f"{ROOT}/tests/planted.py:Slow": {"ranks": [0, 1]}}, "fsdp2"]
    folder = tmp_path / "a folder"
    config = tiny_config(folder, plugins, "llama", training=ENDLESS, checkpoint={"interval": 10})

    def await_launch(number):
        wait_for(
            lambda: (
                len(launches := log_of(config, job).split("mesh  ")) > number
                and launches[number].count("loss") > 2
            )
        )

    with cluster() as nodes:
        job = submitted(nodes, config, "--min-nodes", 1, "--time", "1:00:00")
        await_launch(1)
        nodes.ask("scontrol", "update", f"JobId={job}", "TimeLimit=10")  # within the grace
        wait_for(lambda: nodes.job(job)["Restarts"] == "1")
        nodes.ask("scontrol", "update", f"JobId={job}", "TimeLimit=60")
        saved = re.search(r"Stopped at step (\d+)", log_of(config, job))[1]
        await_launch(2)
        assert f"resuming after step {saved}\n" in log_of(config, job)
        assert nodes.job(job)["NumNodes"] == "2"

        nodes.kill("node2")
        await_launch(3)
        assert nodes.job(job)["NodeList"] == "node1"

        nodes.ask("scancel", job)
        wait_for(lambda: nodes.job(job)["JobState"] == "CANCELLED")
    steps = len(metrics(config))
    assert f"step-{steps}" in checkpoints(config) and f"Stopped at step {steps}" in log_of(
        config, job
    )
    unbroken = {"output_dir": tmp_path / "unbroken", "training": {"total_steps": steps}}
    train(alone := config.changed(plugins=[], **unbroken))
    assert losses(config) == pytest.approx(losses(alone), rel=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("plugin", "state", "restarts"),
    [
        (fault("raise", 2), "FAILED", "1"),
        (fault("nan", 1, 2, 3), "FAILED", "0"),
        (fault("memory", 2), "COMPLETED", "0"),
    ],
    ids=["a crash", "a mistake", "no memory"],
)
def test_a_job_is_queued_again_only_while_that_can_help(tmp_path, plugin, state, restarts):
    config = tiny_config(tmp_path, [plugin, "ddp"], "llama")
    with cluster() as nodes:
        job = submitted(nodes, config, "--max-restarts", 1)
        wait_for(lambda: nodes.job(job)["JobState"] in ("FAILED", "COMPLETED"))
        assert (nodes.job(job)["JobState"], nodes.job(job)["Restarts"]) == (state, restarts)
    assert "mesh  " in log_of(config, job)  # the ranks have met, so the fault is the planted one


def test_the_script_asks_for_the_partitions_gpus(tmp_path, lightron, monkeypatch):
    listed = (
        "debug* (null)\nbig gpu:h100:4(S:0),gpu:h100_2g.20gb:4(S:1),shard:32\nold gpu:2\nold gpu:4"
    )
    monkeypatch.setattr(slurm, "_ask_slurm", lambda *_: listed)
    config = tiny_config(tmp_path, ["ddp"], "llama", training={"device": "auto"})
    words = "submit", write_config(config, tmp_path / "c.yaml"), "--dry-run", "--nodes", 2
    script = lightron(*words, "--partition", "big", "--sbatch=--account=lab")
    assert all(f"#SBATCH --{each}\n" in script for each in ("gpus-per-node=8", "account=lab"))
    assert run("bash", "-n", input=script).returncode == 0 and not config.output_dir.exists()
    assert "gpus-per-node" not in lightron(*words)
    for mistake, message in [
        (["--partition", "old"], "2 or 4 GPUs"),
        (["--partition", "none"], "Slurm has no none"),
        (["--time", "5"], "no time to train"),
        (["--min-nodes", 1, "plugins.ddp.size=2"], "That is on 1 node"),
        (["--sbatch", "--comment=a\nrm x"], "line break"),
    ]:
        assert message in lightron(*words, *mistake, status=2)


def test_the_kubernetes_manifest_follows_the_published_schema():
    manifest = yaml.safe_load((ROOT / "configs/cluster/kubernetes/jobset.yaml").read_text())
    kinds = {"spec": JobsetV1alpha2JobSetSpec, "metadata": IoK8sApimachineryPkgApisMetaV1ObjectMeta}
    for key, kind in kinds.items():  # a key that the schema lacks would be dropped
        assert kind.from_dict(manifest[key]).to_dict() == manifest[key]
    assert manifest["apiVersion"] == "jobset.x-k8s.io/v1alpha2"
    [job] = manifest["spec"]["replicatedJobs"]
    spec = job["template"]["spec"]
    [container] = spec["template"]["spec"]["containers"]
    words = shlex.split(" ".join(container["command"]).replace("$(JOB_COMPLETION_INDEX)", "0"))
    arguments = parse_args(words[1:])
    assert int(arguments.nnodes) == spec["completions"] == spec["parallelism"]
    assert arguments.nproc_per_node == container["resources"]["limits"]["nvidia.com/gpu"]
    name = manifest["metadata"]["name"]
    assert arguments.master_addr == f"{name}-{job['name']}-0-0.{name}"
    assert arguments.shutdown_timeout < spec["template"]["spec"]["terminationGracePeriodSeconds"]
    _, path, *overrides = arguments.training_script_args
    assert load_config(ROOT / path, overrides).output_dir.is_relative_to(
        container["volumeMounts"][0]["mountPath"]
    )
