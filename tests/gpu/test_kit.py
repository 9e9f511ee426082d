"""The runner of the GPU kit's stages, on stages that are made to go wrong."""

import json

import pytest

from tests.gpu_kit import stages
from tests.support.processes import is_alive, wait_for

TESTS = {
    "hangs": """
import subprocess, sys, time
def test():
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"], start_new_session=True)
    open(__file__ + ".pid", "w").write(str(child.pid))
    time.sleep(600)
""",
    "skips": "import pytest\ndef test_good(): pass\ndef test_skipped(): pytest.skip('no such library')",
    "crashes": "import os\ndef test(): os._exit(3)",
    "passes": """
import json, pathlib
def test(): assert len(json.loads((pathlib.Path(__file__).parent / "out/report.json").read_text())["stages"]) == 3
""",
}


@pytest.fixture
def run(tmp_path, monkeypatch):
    for name, text in TESTS.items():
        (tmp_path / f"test_{name}.py").write_text(text)
    made = {name: stages.Stage(name, [str(tmp_path / f"test_{name}.py")], 60, "nothing") for name in TESTS}
    made["hangs"] = made["hangs"]._replace(seconds=6)
    monkeypatch.setattr(stages, "STAGES", made | {"two": made["passes"]._replace(gpus=2)})
    monkeypatch.setattr(stages, "DESCRIBE_MACHINE", """print('{"gpus": ["a card"]}')""")
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")

    def run(*words):
        status = stages.main([*words, "--out", str(tmp_path / "out")])
        return status, json.loads((tmp_path / "out/report.json").read_text())["stages"]

    return run


def test_it_goes_on_after_a_hang_a_skip_and_a_crash_and_reports_as_it_goes(run, tmp_path):
    status, results = run()
    assert status == 1
    assert {name: (each["status"], *each["problems"]) for name, each in results.items()} == {
        "hangs": ("failed", "it was stopped after 6 s"),
        "skips": ("failed", "test_skipped: skipped: no such library"),
        "crashes": ("failed", "it ended with status 3; see the log"),
        "passes": ("passed",),
        "two": ("left out", "it needs 2 GPUs"),
    }
    wait_for(lambda: not is_alive(int((tmp_path / "test_hangs.py.pid").read_text())), "the stage's child to end")


def test_a_stage_that_is_asked_for_fails_if_it_has_no_time_or_no_gpu(run):
    status, results = run("skips", "two", "--minutes", "0")
    assert (status, [each["status"] for each in results.values()]) == (1, ["failed", "failed"])
