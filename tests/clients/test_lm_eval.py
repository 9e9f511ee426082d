import json
import os
import subprocess
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.cluster import MODEL

QUESTIONS = [
    {"question": "The capital of France is", "choices": ["Paris", "a large dog"], "label": 0},
    {"question": "Water freezes at zero degrees", "choices": ["of freedom in São Paulo", "Celsius"], "label": 1},
    {"question": "The opposite of hot is", "choices": ["cold", "Tuesday"], "label": 0},
]


def test_log_likelihoods_match_transformers(cluster, real_model, tmp_path):
    (tmp_path / "questions.jsonl").write_text("\n".join(map(json.dumps, QUESTIONS)))
    task = {
        "task": "small",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "questions.jsonl")}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}],
    }
    (tmp_path / "small.yaml").write_text(json.dumps(task))
    arguments = f"model={MODEL},base_url={cluster.url}/completions,tokenizer={real_model}"
    command = [sys.executable, "-m", "lm_eval", "--model", "local-completions", "--model_args", arguments]
    command += [
        "--tasks",
        tmp_path / "small.yaml",
        "--batch_size",
        "4",
        "--log_samples",
        "--output_path",
        tmp_path / "out",
    ]
    offline = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_DATASETS_CACHE": str(tmp_path / "cache")}
    subprocess.run(command, check=True, cwd=tmp_path, env=os.environ | offline | {"OPENAI_API_KEY": "secret"})

    tokenizer = AutoTokenizer.from_pretrained(real_model)
    oracle = AutoModelForCausalLM.from_pretrained(real_model, dtype=torch.float32)
    samples = list(map(json.loads, next((tmp_path / "out").rglob("samples_*.jsonl")).read_text().splitlines()))
    assert [sample["acc"] for sample in samples] == [1, 1, 1]
    for sample in samples:
        question = sample["doc"]["question"]
        for choice, (measured, _) in zip(sample["doc"]["choices"], sample["filtered_resps"], strict=True):
            tokens, start = tokenizer.encode(f"{question} {choice}"), len(tokenizer.encode(question))
            with torch.no_grad():
                logprobs = oracle(torch.tensor([tokens])).logits[0].log_softmax(1)
            expected = sum(logprobs[place - 1, tokens[place]].item() for place in range(start, len(tokens)))
            assert float(measured) == pytest.approx(expected, abs=0.02)
