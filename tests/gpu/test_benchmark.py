import re

import pytest
import torch
from rich.console import Console

from benchmarks.figures.gpu import Bench, report
from tests.gpu.conftest import DEVICE


@pytest.mark.parametrize("backend", ["flashinfer"], indirect=True)
def test_the_speed_report_runs_on_a_tiny_shape(tmp_path, backend):
    sizes = {"vocab_size": 300, "hidden_size": 128, "intermediate_size": 64, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1}
    table = report(Bench(tmp_path, torch.device(DEVICE), sizes, prompt=64, answer=16), "tiny", [backend])
    with (console := Console(width=200)).capture() as shown:
        console.print(table)
    assert len(re.findall(r"\d+% of the limit \((?:meets|MISSES) (?:75|60)%\), [\d.]+x transformers", shown.get())) == 2
