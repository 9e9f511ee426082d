"""Real chat templates, from the trl package, and tokenizers that have their special tokens."""

import re
import subprocess
import sys
from functools import cache

from baton.protocol.workers import TextAssets
from baton.router.text.model_text import ModelText
from tests.support.programs import TOOLS, fetching
from tests.support.tiny_models import make_tokenizer

VERSION = "1.20.0"
# Families that trl has no template for. These were written for the tests, from the makers' descriptions.
_CALLS = (
    "{% for m in messages %}{% if m.tool_calls %}CALLS{% else %}[{{ m.role }}]{{ m.content }}{% endif %}{% endfor %}"
)
_OWN = {
    "kimi_k2": "<|tool_calls_section_begin|>{% for c in m.tool_calls %}<|tool_call_begin|>{{ c.id }}"
    "<|tool_call_argument_begin|>{{ c.function.arguments | tojson }}<|tool_call_end|>{% endfor %}"
    "<|tool_calls_section_end|>",
    "mistral_7b": "[TOOL_CALLS] [{% for c in m.tool_calls %}{{ (c.function | tojson)[:-1] }}"
    "{% if c.id | length != 9 %}{{ raise_exception('ids have nine characters') }}{% endif %}"
    ', "id": "{{ c.id }}"}{{ "]" if loop.last else ", " }}{% endfor %}',
}


@cache
def source(name):
    if name in _OWN:
        return "{{ tools | tojson if tools else '' }}" + _CALLS.replace("CALLS", _OWN[name])
    folder = TOOLS / f"trl-{VERSION}"
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile", "--target", folder]
    with fetching("trl"):
        if not folder.exists():
            subprocess.run([*install, f"trl=={VERSION}"], check=True)
    return (folder / "trl/chat_templates" / f"{name}.jinja").read_text()


def tokenizer_for(name, with_markers=True):
    tokenizer = make_tokenizer()
    tokenizer.chat_template = source(name)
    markers = re.findall(r"<\|\w+\|>|<｜[^<>]+｜>|\[/?[A-Z_]{4,}]|</?think>|</?tool_call>", source(name))
    markers += ["<|constrain|>"] * ("<|channel|>" in markers)
    tokenizer.add_tokens(sorted(set(markers)) if with_markers else [], special_tokens=True)
    return tokenizer


@cache
def model_text(name, with_markers=True):
    tokenizer, special = tokenizer_for(name, with_markers), {"bos_token": "<s>", "eos_token": "</s>"}
    json = tokenizer.backend_tokenizer.to_str()
    return ModelText(TextAssets(json, source(name), special, len(tokenizer), (1,), 1.0, 0, 1.0))
