"""SmolLM2 through the split, against fp32 `transformers`."""

import json
import random
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.cluster import MODEL, Cluster
from tests.support.engines import generate, job, load

ROOT = Path(__file__).parents[2]
NEW_TOKENS = 24
SHORT = [
    "The capital of France is",
    "def fibonacci(n):\n    if n < 2:",
    "Once upon a time, in a village by the sea, there lived",
    "1, 1, 2, 3, 5, 8, 13,",
    "Translate into French: the weather is lovely today.\nFrench:",
    "El río más largo de América del Sur es",
    "日本の首都は東京です。中国の首都は",
    "SELECT name, COUNT(*) FROM orders WHERE",
    "Dear committee,\n\nI am writing to",
    "Best day ever 🎉🎉 we finally",
    "Q: If a train covers 60 km in 45 minutes, how fast is it going?\nA:",
    '{"name": "Ada", "born": 1815, "known_for":',
]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, real_model):
    with Cluster(tmp_path_factory.mktemp("real"), real_model) as running:
        yield running.with_workers("prefill", "decode")


def varied_prompts(tokenizer):
    rng = random.Random(0)
    licence = (ROOT / "LICENSE").read_text()
    records = json.dumps([{"id": n, "price": rng.randrange(999), "sold": rng.random() < 0.5} for n in range(200)])
    code = "".join(f"def scale_{n}(x):\n    return x * {rng.randrange(99)} + {n}\n\n" for n in range(200))
    diary = " ".join(
        f"On day {n} we walked {rng.randrange(30)} miles and saw {rng.randrange(9)} deer." for n in range(99)
    )
    chat = [{"role": "system", "content": "Answer briefly."}, {"role": "user", "content": "Why is the sky blue?"}]
    long = [(licence, 100), (diary, 241), (records, 480), (code, 777), (licence[2000:], 1500), (diary, 1025)]
    return [
        *(tokenizer.encode(text) for text in SHORT),
        tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"],
        *(tokenizer.encode(text)[:length] for text, length in long),
        tokenizer.encode(licence + code)[:3000],
    ]


@pytest.mark.timeout(600)
def test_greedy_output_equals_transformers(cluster, real_model):
    prompts = varied_prompts(AutoTokenizer.from_pretrained(real_model))
    assert (len(prompts), min(map(len, prompts)), max(map(len, prompts))) == (20, 5, 3000)
    answers = [cluster.answer(prompt, temperature=0, max_tokens=NEW_TOKENS) for prompt in prompts]
    assert cluster.figures(cluster.workers[1])["prompt_tokens_computed"] == 0

    torch.set_num_threads(2)
    oracle = AutoModelForCausalLM.from_pretrained(real_model, dtype=torch.float32)
    partings, worst = 0, 0
    for prompt, answer in zip(prompts, answers, strict=True):
        # Fed Baton's own tokens, the oracle judges every position, also after a parting.
        tokens = torch.tensor(answer["token_ids"])
        with torch.no_grad():
            logits = oracle(torch.tensor([prompt + answer["token_ids"][:-1]]), logits_to_keep=NEW_TOKENS).logits[0]
        logprobs = logits.log_softmax(-1)
        chosen = logprobs[range(NEW_TOKENS), tokens]
        assert (logprobs.max(-1).values - chosen).max() < 0.05
        partings += int((logprobs.argmax(-1) != tokens).sum())
        worst = max(worst, float((chosen - torch.tensor(answer["logprobs"])).abs().max()))
    print(f"{partings} partings; logprobs differ by at most {worst:.4f}")
    assert worst < 0.05


def test_bfloat16_arithmetic_is_closer_to_float32_than_transformers_bfloat16(real_model):
    tokens = AutoTokenizer.from_pretrained(real_model).encode((ROOT / "LICENSE").read_text())[:64]
    lengths = range(4, 65, 4)

    def oracle(dtype):
        with torch.no_grad():
            logits = AutoModelForCausalLM.from_pretrained(real_model, dtype=dtype)(torch.tensor([tokens])).logits[0]
        return logits[[length - 1 for length in lengths]].float().log_softmax(-1)

    jobs = [job(tokens[:length], 1, logprobs=20) for length in lengths]
    tops = torch.tensor([answer[0].alternatives for answer in generate(load(real_model, arithmetic="bfloat16"), jobs)])
    exact, rough = (oracle(dtype).gather(1, tops[..., 0].long()) for dtype in (torch.float32, torch.bfloat16))
    ours, theirs = (tops[..., 1] - exact).abs(), (rough - exact).abs()
    print(f"mean error {ours.mean():.4f} against {theirs.mean():.4f}; worst {ours.max():.4f} and {theirs.max():.4f}")
    assert ours.mean() <= theirs.mean() and ours.max() <= theirs.max()


def test_the_openai_client_streams_a_sensible_answer(cluster):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    chunks = list(cluster.client.chat.completions.create(model=MODEL, messages=messages, temperature=0, stream=True))
    assert "Paris" in "".join(chunk.choices[0].delta.content for chunk in chunks)
    assert chunks[-1].choices[0].finish_reason == "stop"
