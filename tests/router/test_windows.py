"""A long text that is tokenized in windows gets the ids of one call, in bounded memory."""

import random
import subprocess
import sys
from functools import cache

import pytest
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from baton.router.text.windows import encode_in_windows

PIECES = [*"ab01 \n.é日🎉", "e\u0301", "the ", " fox", "123", "  ", "\n\n", "'s", "<s>", "<eat>", "aa", "00"]
LLAMA3 = r"(?i:'s|'t)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
KINDS = ["gpt2", "prefix space", "llama3", "digits from the right", "llama2", "metaspace", "unigram"]


def random_text(rng, runs, longest):
    return "".join(rng.choice(PIECES) * rng.choice([1] * 30 + [2, 5, rng.randint(1, longest)]) for _ in range(runs))


@cache
def trained(kind):
    tokenizer = Tokenizer(models.Unigram() if kind == "unigram" else models.BPE(unk_token="<unk>", fuse_unk=True))
    if kind in ("gpt2", "prefix space"):
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=kind != "gpt2")
    elif kind in ("llama3", "digits from the right"):
        pattern = Regex(LLAMA3 if kind == "llama3" else r"\d{1,3}(?=(?:\d{3})*(?!\d))|\s+")
        steps = [pre_tokenizers.Split(pattern, "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
        tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.NFC(), pre_tokenizers.Sequence(steps)
    elif kind == "llama2":
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=kind == "unigram")
    options = {"vocab_size": 90, "special_tokens": ["<s>", "<unk>"], "show_progress": False}
    if kind == "unigram":
        trainer = trainers.UnigramTrainer(unk_token="<unk>", max_piece_length=6, **options)
    else:
        trainer = trainers.BpeTrainer(max_token_length=8, **options)
    tokenizer.train_from_iterator([random_text(random.Random(seed), 100, 12) for seed in range(20)], trainer)
    tokenizer.add_special_tokens([AddedToken("<eat>", lstrip=True, rstrip=True)])
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A <s>", special_tokens=[("<s>", 0)])
    return tokenizer


@pytest.mark.parametrize("kind", KINDS)
def test_windows_give_the_ids_of_one_call(kind):
    tokenizer, joined = trained(kind), 0
    for seed in range(60):
        text, special = random_text(random.Random(seed), 200, 250), bool(seed % 2)
        if (ids := encode_in_windows(tokenizer, text, special, stride=101, margin=16)) is not None:
            assert ids == tokenizer.encode(text, add_special_tokens=special).ids, seed
            joined += 1
    assert joined >= 50


@pytest.mark.parametrize("kind", ["gpt2", "llama3", "llama2", "metaspace"])
@pytest.mark.parametrize("digits", ["0", "123"])
def test_an_endless_number_needs_no_single_call(kind, digits):
    tokenizer, text = trained(kind), digits * 1000
    assert encode_in_windows(tokenizer, text, True, stride=101, margin=16) == tokenizer.encode(text).ids


MEASURE = """
import sys
from baton.protocol.workers import TextAssets
from baton.router.text.model_text import ModelText

def peak():
    return next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith("VmHWM"))

text = ModelText(TextAssets(sys.stdin.read(), None, {}, 100, (0,), 1.0, 0, 1.0))
before = peak()
print(len(text.encode_prompt("1 2" * 500_000, False)), (peak() - before) >> 10)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_memory_stays_bounded():
    tokenizer = Tokenizer(models.BPE({"1": 0, "2": 1, "Ġ": 2}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    done = subprocess.run([sys.executable, "-c", MEASURE], input=tokenizer.to_str(), text=True, capture_output=True)
    assert done.returncode == 0, done.stderr
    tokens, megabytes = map(int, done.stdout.split())
    assert tokens == 1_500_000
    assert megabytes < 80
