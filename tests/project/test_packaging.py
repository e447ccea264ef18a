import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.support.docs import blocks, printed
from tests.support.servers import ROOT

DOCKERFILE = (ROOT / "Dockerfile").read_text()


def run(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.fixture
def source(tmp_path):
    """What the Dockerfile copies, and nothing else."""
    folder = tmp_path / "source"
    folder.mkdir()
    for line in re.findall(r"^COPY (.*) \S+$", DOCKERFILE, re.M):
        for name in line.split():
            if (ROOT / name).is_dir():
                shutil.copytree(
                    ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__")
                )
            else:
                shutil.copy(ROOT / name, folder)
    return folder


@pytest.mark.packaging
@pytest.mark.timeout(900)
@pytest.mark.parametrize("route", ["wheel", "git", "Dockerfile"])
def test_an_installed_copy_runs_the_readme(tmp_path, source, route):
    python = tmp_path / "venv/bin/python"
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    arguments = ["--constraint", "constraints.txt"]
    if route == "wheel":
        run(python, "-m", "pip", "wheel", "--no-deps", "-w", tmp_path, source)
        (wheel,) = tmp_path.glob("*.whl")
        with zipfile.ZipFile(wheel) as archive:
            assert "tapewire/py.typed" in archive.namelist()
        arguments.append(wheel)
    elif route == "git":
        identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
        for command in (["init"], ["add", "."], [*identity, "commit", "-m", "Source"]):
            run("git", *command, cwd=source)
        arguments.append(f"git+{source.as_uri()}")
    else:
        arguments = shlex.split(re.search(r"^RUN pip install (.*)", DOCKERFILE, re.M)[1])
    run(python, "-m", "pip", "install", *arguments, cwd=source)
    shutil.rmtree(source)
    code = blocks("README.md", "python")
    assert run(python, "-c", code, cwd=tmp_path).splitlines() == printed(code)
    assert "--data-dir" in run(
        python.with_name("tapewire"), "serve", "--help", env={"NO_COLOR": "1"}
    )


def test_the_images_health_check_follows_readiness(server, monkeypatch):
    _, *arguments = json.loads(
        re.search(r"HEALTHCHECK.*?CMD (\[.*?\])$", DOCKERFILE, re.S | re.M)[1]
    )
    environment = os.environ | {"TAPEWIRE_PORT": server.url.rpartition(":")[2]}
    assert subprocess.run([sys.executable, *arguments], env=environment).returncode == 0
    monkeypatch.setattr(server.runtime, "stopping", True)
    assert subprocess.run([sys.executable, *arguments], env=environment).returncode == 1
