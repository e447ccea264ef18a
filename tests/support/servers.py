"""Live servers on loopback: in a thread, where tests can look inside, or as the real command."""

import contextlib
import os
import re
import subprocess
import sys
import threading
import time
from pathlib import Path
from unittest import mock

from tapewire_service.server import Server
from tapewire_service.settings import Settings
from tests.support.cupy_libraries import CUPYX

ROOT = Path(__file__).parents[2]
COMMAND = str(Path(sys.executable).with_name("tapewire"))


@contextlib.contextmanager
def in_thread(cupy=None, **settings):
    ready = threading.Event()
    with (
        mock.patch("tapewire_service.devices.discovery.importlib")
        if cupy
        else contextlib.nullcontext() as loader
    ):
        if cupy:
            loader.import_module.side_effect = {"cupy": cupy, "cupyx": CUPYX}.get
        server = Server(Settings(port=0, **settings), lambda _: ready.set())
    thread = threading.Thread(target=server.serve_forever, daemon=True)
    thread.start()
    assert ready.wait(30)
    try:
        yield server
    finally:
        server.should_exit = True
        thread.join(30)


@contextlib.contextmanager
def in_process(*flags, **environment):
    """Gives the process, with its `url` and the `log` of its start."""
    command = [COMMAND, "serve", "--port", "0", "--devices", "cpu:0", *map(str, flags)]
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, env=os.environ | environment
    ) as process:
        try:
            process.log = ""
            while not (found := re.search(r"Serving on (\S+)", process.log)):
                line = process.stderr.readline()
                assert line, process.log
                process.log += line
            process.url = found[1]
            yield process
        finally:
            process.kill()


def run_python(code, timeout=60, **environment):
    command = [sys.executable, "-W", "error", "-c", code]
    return subprocess.run(
        command, capture_output=True, text=True, timeout=timeout, env=os.environ | environment
    )


def until(condition, seconds=20):
    """Wait for something that another thread or process is about to do."""
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it did not happen"
        time.sleep(0.005)
