"""A real Slurm cluster on loopback: munge, a controller and two nodes, all in one folder."""

import getpass
import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import pytest
from helpers import kill_tree, run, started, wait_for

NODES = "node1", "node2"
_PATH = f"{os.environ['PATH']}:/usr/sbin"
_CONFIG = """\
ClusterName=loopback
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
# A job's port follows from its id, so clusters that run side by side must not share ids.
FirstJobId={ports[0]}
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
SlurmctldLogFile={folder}/controller.log
SlurmdLogFile={folder}/%n.log
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdTimeout=15
MessageTimeout=5
KillWait=60
NodeName=node1 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[1]} CPUs=2
NodeName=node2 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[2]} CPUs=2
PartitionName=all Nodes=ALL Default=YES State=UP
"""


class Cluster:
    def __init__(self, folder, daemons):
        self.folder, self._daemons = folder, daemons
        self.env = os.environ | {"SLURM_CONF": str(folder / "slurm.conf"), "PATH": _PATH}
        self.env |= {"GLOO_SOCKET_IFNAME": "lo"}
        self._nodes = {}

    def start(self):
        folder, host = self.folder, socket.gethostname().partition(".")[0]
        with ExitStack() as held:
            sockets = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(3)]
            ports = [each.getsockname()[1] for each in sockets]
        config = _CONFIG.format(host=host, ports=ports, user=getpass.getuser(), folder=folder)
        (folder / "slurm.conf").write_text(config)
        (folder / "munge.key").write_bytes(os.urandom(128))
        (folder / "munge.key").chmod(0o600)
        files = {"socket": "socket", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
        self._start("munged", "-F", "-f", *(f"--{k}={folder}/munge.{v}" for k, v in files.items()))
        wait_for((folder / "munge.socket").exists)
        self._start("slurmctld", "-D")
        for node in NODES:
            (folder / node).mkdir()
            self._nodes[node] = self._start("slurmd", "-D", "-N", node)
        wait_for(lambda: self.ask("sinfo", "-h", "-o", "%D %t") == "2 idle")

    def _start(self, *command):
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        return self._daemons.enter_context(started(*command, env=self.env, **quiet))

    def ask(self, *command):
        return run(*command, env=self.env).stdout.strip()

    def job(self, number):
        """What Slurm says of it, by key."""
        words = self.ask("scontrol", "show", "job", number).split()
        return dict(word.split("=", 1) for word in words if "=" in word)

    def kill(self, node):
        """As a power cut would: its daemon, and the steps that it has started, at once."""
        steps = []
        for path in (self.folder / node).glob(f"{node}_*.*"):  # each step listens on a socket
            with socket.socket(socket.AF_UNIX) as probe, suppress(OSError, psutil.NoSuchProcess):
                probe.connect(str(path))
                owner = probe.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)[:4]
                steps.append(psutil.Process(int.from_bytes(owner, "little")))
        for process in (self._nodes[node], *steps):
            kill_tree(process)


@contextmanager
def cluster():
    if not all(shutil.which(name, path=_PATH) for name in ("munged", "slurmctld", "slurmd")):
        give_up = pytest.fail if os.environ.get("LIGHTRON_NEEDS_SLURM") else pytest.skip
        give_up("needs Debian's slurm-wlm and munge")
    # Not in pytest's folder, whose path is too long for a socket.
    with tempfile.TemporaryDirectory(prefix="slurm-") as folder, ExitStack() as daemons:
        slurm = Cluster(Path(folder), daemons)
        slurm.start()
        try:
            yield slurm
        finally:
            for node in NODES:
                slurm.kill(node)
