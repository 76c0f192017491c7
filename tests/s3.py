"""S3 servers on loopback, with made-up credentials. Each can go away and come back."""

import json
import os
import socket
import subprocess
from contextlib import ExitStack, contextmanager, suppress

from helpers import started, wait_for


def free_ports(count):
    with ExitStack() as sockets:
        probes = [
            sockets.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [probe.getsockname()[1] for probe in probes]


class Moto:
    def __init__(self, folder):
        [self.port] = free_ports(1)

    def start(self):
        from moto.server import ThreadedMotoServer

        self._server = ThreadedMotoServer("127.0.0.1", self.port, verbose=False)
        self._server.start()

    def stop(self):
        self._server.stop()


class SeaweedFs:
    def __init__(self, folder):
        services = ("s3", "master", "volume", "filer")
        names = [f"{service}.port{kind}" for service in services for kind in ("", ".grpc")]
        ports = dict(zip(names, free_ports(len(names)), strict=True))
        user = {"accessKey": "made-up", "secretKey": "made-up"}
        identity = {
            "name": "test",
            "credentials": [user],
            "actions": ["Admin", "Read", "Write", "List"],
        }
        (users := folder / "users.json").write_text(json.dumps({"identities": [identity]}))
        options = ports | {
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "dir": folder,
            "master.telemetry": "false",
            "master.volumeSizeLimitMB": 256,
            "s3.config": users,
            "s3.port.iceberg": 0,
            "volume.max": 100,
            "volume.preStopSeconds": 0,
        }
        self.port, self._running = ports["s3.port"], ExitStack()
        self._command = ["weed", "server", "-s3", *(f"-{k}={v}" for k, v in options.items())]

    def start(self):
        silent = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self._process = self._running.enter_context(started(*self._command, **silent))
        wait_for(self._answers)

    def stop(self):
        self._process.terminate()
        self._process.wait(60)
        self._running.close()

    def _answers(self):
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
            return True
        return False


@contextmanager
def serving(kind, folder, monkeypatch):
    """A running server with the bucket `s3://bucket`, at which all clients now point."""
    import s3fs

    server = kind(folder)
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
        monkeypatch.delenv(name)
    variables = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.port}",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_DEFAULT_REGION": "us-east-1",
        **dict.fromkeys(["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"], "made-up"),
        **dict.fromkeys(["AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"], os.devnull),
        **dict.fromkeys(["NO_PROXY", "no_proxy"], "127.0.0.1"),
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    s3fs.S3FileSystem.clear_instance_cache()
    server.start()
    try:
        server.files = s3fs.S3FileSystem(use_listings_cache=False)
        server.files.mkdir("bucket")
        yield server
        server.files.rm("bucket", recursive=True)
    finally:
        server.stop()
