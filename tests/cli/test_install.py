"""What users install serves from a fresh environment outside the checkout, on the compiled kernels."""

import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from tests.support.serving import serving

pytestmark = [pytest.mark.install, pytest.mark.timeout(1800)]

ROOT = Path(__file__).parents[2]


def wheel(folder):
    """Built by way of the source archive, so that both are checked."""
    subprocess.run([sys.executable, "-m", "build", "--outdir", folder / "dist", ROOT], check=True)
    return next((folder / "dist").glob("*.whl"))


def git(_folder):
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git])
def test_a_fresh_install_serves(tmp_path, tiny_model, source):
    programs = tmp_path / "env/bin"
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "env"], check=True)
    subprocess.run([programs / "pip", "install", "-q", "-c", ROOT / "requirements.lock", source(tmp_path)], check=True)
    with serving(tmp_path, tiny_model, "--split", "always", baton=programs / "baton") as server:
        reply = httpx.post(f"{server.url}/v1/completions", json={"prompt": "a", "max_tokens": 9, "ignore_eos": True})
        assert reply.json()["usage"]["completion_tokens"] == 9
        assert [worker["kernels"][:4] for worker in httpx.get(f"{server.url}/cluster").json()["workers"]] == [
            "cpu-"
        ] * 2
