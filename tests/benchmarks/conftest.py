import json
import sys

import pytest

from baton.cli.main import main


@pytest.fixture
def bench(monkeypatch, capsys, tmp_path):
    """Runs `baton bench` in a scratch folder. Gives what it printed, or with `fails`, its last words."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("BATON_STATE_DIR", str(tmp_path / "state"))

    def run(*words, fails=False):
        monkeypatch.setattr(sys, "argv", ["baton", "bench", *map(str, words)])
        if not fails:
            main()
            return capsys.readouterr().out
        with pytest.raises(SystemExit) as exit:
            main()
        assert exit.value.code
        return capsys.readouterr().err

    return run


@pytest.fixture
def results(bench, tmp_path):
    """The same, but it gives the saved JSON."""

    def run(*words):
        bench(*words, "--json", "results.json")
        return json.loads((tmp_path / "results.json").read_text())

    return run


@pytest.fixture
def profile(tmp_path):
    """Writes profile.json. A step takes 10 ms, and 1 ms for each token."""

    def write(**changes):
        sizes = {"kv_cache_tokens": 65536, "kv_bytes_per_token": 10_000, "max_model_len": 4096}
        sizes |= {"max_num_seqs": 64, "max_num_batched_tokens": 250}
        content = {"model": "m", "timing": {"per_step": 0.01, "per_token": 0.001}, **sizes, **changes}
        (tmp_path / "profile.json").write_text(json.dumps(content))
        return tmp_path / "profile.json"

    write()
    return write
