"""The demo's command, from the last commit as pip installs it. The dependencies are this environment's."""

import json
import os
import re
import shlex
import subprocess
import sys
import sysconfig

import pytest

from tests.manual.blocks import ROOT

pytestmark = [
    pytest.mark.slow,
    pytest.mark.hub,
    pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout"),
]
PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check"]
OF_THE_TESTS = ("PYTHONPATH", "JAX_NUM_CPU_DEVICES")  # variables that a user would not have


def output(*command, folder):
    environment = {name: value for name, value in os.environ.items() if name not in OF_THE_TESTS}
    environment["JAX_PLATFORMS"] = "cpu"
    ended = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    return ended.stdout


def wheel(folder):
    output("git", "clone", ROOT, "clone", folder=folder)  # as a build leaves files among the sources
    output(*PIP, "wheel", "--no-deps", "./clone", folder=folder)
    return next(folder.glob("*.whl"))


def git_url(_):
    return f"git+{ROOT.as_uri()}@{output('git', 'rev-parse', 'HEAD', folder=ROOT).strip()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_the_demo_runs_outside_the_checkout(source, tmp_path):
    output(sys.executable, "-m", "venv", "--without-pip", "venv", folder=tmp_path)
    output(*PIP, "--python", "venv/bin/python", "install", "--no-deps", source(tmp_path), folder=tmp_path)
    [packages] = tmp_path.glob("venv/lib/*/site-packages")
    # The .pth files in a folder that is added this way are not read, so the checkout stays out of reach.
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    listing = ["git", "ls-tree", "-r", "--name-only", "HEAD", "strata_jax", "pallas_kernels"]
    assert [name for name in output(*listing, folder=ROOT).splitlines() if not (packages / name).exists()] == []

    script = (ROOT / "scripts" / "demo").read_text().replace("\\\n", " ")
    words = shlex.split(re.search(r'bin/strata-jax" (.*) "\$@"', script)[1])
    program = tmp_path / "venv" / "bin" / "strata-jax"
    reply = json.loads(output(program, *words, "--max-new=12", "--json", folder=tmp_path))
    assert "sky" in reply["text"] and reply["drafts_accepted"] > 0
