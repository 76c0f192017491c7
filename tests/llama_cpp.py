"""llama.cpp's programs, as `make .llama` installs them or as they are on the PATH."""

import os
import shutil
import socket
import subprocess
from contextlib import contextmanager, suppress

import httpx
import pytest
from helpers import ROOT, started, wait_for


def program(name):
    """Without it the test is skipped, but not in CI."""
    folders = [*map(str, ROOT.glob(".llama/*/bin")), os.environ["PATH"]]
    if path := shutil.which(name, path=":".join(folders)):
        return path
    assert not os.environ.get("CI"), f"{name} is not installed"
    return pytest.skip(f"needs {name}; `make .llama` installs it")


def free_port():
    with socket.socket() as own:
        own.bind(("127.0.0.1", 0))
        return own.getsockname()[1]


@contextmanager
def serving(command, port, ready, log, **how):
    """Gives a function that posts to the server."""
    client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=200, trust_env=False)

    def is_ready():
        assert server.poll() is None, log.read_text(errors="replace")[-1500:]
        with suppress(httpx.TransportError):
            return client.get(ready).is_success

    def post(path, **values):
        return client.post(path, json=values).raise_for_status().json()

    with (
        log.open("wb") as output,
        started(*command, stdout=output, stderr=subprocess.STDOUT, **how) as server,
        client,
    ):
        wait_for(is_ready)
        yield post


def llama_server(model, *more):
    port = free_port()
    exact = "-ctk", "f32", "-ctv", "f32", "-fa", "off"
    command = program("llama-server"), "-m", model, "--port", port, "--offline", "-t", 1, "-np", 1
    return serving([*command, "-c", 256, *exact, *more], port, "/health", model.with_suffix(".log"))
