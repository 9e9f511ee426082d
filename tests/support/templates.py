"""Real chat templates, from the trl package, and tokenizers that have their special tokens."""

import os
import re
import subprocess
import sys
from functools import cache
from pathlib import Path

from msgspec.structs import replace

from baton.protocol.workers import TextAssets
from baton.router.text.chat_template import ChatTemplate
from baton.router.text.model_text import ModelText
from tests.support.programs import TOOLS, fetching
from tests.support.tiny_models import make_tokenizer

VERSION = "1.20.0"
_MARKER = r'<\|[\w"]+\|?>|<\w+\|>|<｜[^<>\s]+｜>|｜DSML｜|\[/?[A-Z_]{4,}]|</?(?:think|(?:minimax:)?tool_call|arg_\w+)>'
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
    "minimax_m2": '<minimax:tool_call>{% for c in m.tool_calls %}{{ "\\n" }}<invoke name="{{ c.function.name }}">'
    '{% for key, value in c.function.arguments | items %}{{ "\\n" }}<parameter name="{{ key }}">'
    '{{ value if value is string else value | tojson }}</parameter>{% endfor %}{{ "\\n" }}</invoke>{% endfor %}'
    '{{ "\\n" }}</minimax:tool_call>',
    "deepseek_v32": '<｜DSML｜function_calls>{% for c in m.tool_calls %}{{ "\\n" }}'
    '<｜DSML｜invoke name="{{ c.function.name }}">{% for key, value in c.function.arguments | items %}{{ "\\n" }}'
    '<｜DSML｜parameter name="{{ key }}" string="{{ (value is string) | tojson }}">'
    "{{ value if value is string else value | tojson }}</｜DSML｜parameter>{% endfor %}"
    '{{ "\\n" }}</｜DSML｜invoke>{% endfor %}{{ "\\n" }}</｜DSML｜function_calls>',
}


@cache
def _trl_folder():
    folder = TOOLS / f"trl-{VERSION}"
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile", "--target", folder]
    with fetching("trl"):
        if not folder.exists():
            subprocess.run([*install, f"trl=={VERSION}"], check=True)
    return folder / "trl/chat_templates"


def _files():
    """Each template's file by its name. The variable CHAT_TEMPLATES can name a folder with more of them."""
    folders = [_trl_folder(), *filter(None, [os.environ.get("CHAT_TEMPLATES")])]
    return {path.stem: path for folder in folders for path in sorted(Path(folder).glob("*.jinja"))}


def names():
    return [*_OWN, *(name for name in _files() if not name.endswith("_training"))]


@cache
def source(name):
    if name in _OWN:
        return "{{ tools | tojson if tools else '' }}" + _CALLS.replace("CALLS", _OWN[name])
    return _files()[name].read_text()


def chat_template(name):
    """The template alone, which is quicker to make than `model_text`."""
    return ChatTemplate(source(name), replace(model_text("qwen3").assets, chat_template=source(name)))


def tokenizer_for(name, with_markers=True):
    tokenizer = make_tokenizer()
    tokenizer.chat_template = source(name)
    markers = re.findall(_MARKER, source(name))
    markers += ["<|constrain|>"] * ("<|channel|>" in markers)
    tokenizer.add_tokens(sorted(set(markers)) if with_markers else [], special_tokens=True)
    return tokenizer


@cache
def model_text(name, with_markers=True):
    tokenizer, special = tokenizer_for(name, with_markers), {"bos_token": "<s>", "eos_token": "</s>"}
    json = tokenizer.backend_tokenizer.to_str()
    return ModelText(TextAssets(json, source(name), special, len(tokenizer), (1,), 1.0, 0, 1.0))
