"""Logits processors, as an operator would write them."""

import json
from pathlib import Path

import torch


def count_up(params):
    """Each token is the last one plus `step`, until `fail_at`."""
    step = int(params["step"])

    def process(prompt, answer, logits):
        if len(answer) == params.get("fail_at"):
            raise RuntimeError("out of ideas")
        forced = torch.full_like(logits, -torch.inf)
        forced[((answer or prompt)[-1] + step) % len(logits)] = 0
        return forced

    return process


def say(params):
    """Has the model write the given tokens, and end."""

    def process(_prompt, answer, logits):
        logits[[*params["tokens"], 1][len(answer)]] = 1e4

    return process


def save_prompt(params):
    def process(prompt, _answer, _logits):
        Path(params["path"]).write_text(json.dumps(list(prompt)))

    return process


FLAG = f"up={__name__}:count_up,{__name__}:say,{__name__}:save_prompt"
