"""Reads the YAML file of `--config`, which maps flags to their values as vLLM's does.

A value is taken as the text that was written, and is then parsed as its flag's value is. YAML's own types would turn
the key `0123` into 83, and the revision `1.10` into 1.1.
"""

import json
import re
from pathlib import Path

import yaml

from baton.cli.options import Options, Takes, Vocabulary
from baton.runtime.files import read_text
from baton.runtime.startup import StartupError, first_line

_NULLS = ("null", "Null", "NULL", "~", "None")
_EXPECTED = "write one flag on each line, such as `max-model-len: 8192`"


def read_config(path: str, vocabulary: Vocabulary, secrets: frozenset[str]) -> Options:
    """A null or an empty list leaves a flag out, unless it is one of `secrets`, where that would remove a guard."""
    try:
        loader = yaml.SafeLoader(read_text(Path(path)))
        root = loader.get_single_node()
        if not isinstance(root, yaml.MappingNode):
            raise StartupError(f"{path} has no flags; {_EXPECTED}")
        return _options(path, loader, root, vocabulary, secrets)
    except OSError as error:
        raise StartupError(f"cannot read --config {path} ({error.strerror}); check the path") from None
    except yaml.MarkedYAMLError as error:
        mark = (error.context_mark if "scanning" in str(error.context) else None) or error.problem_mark
        line = f", line {mark.line + 1}" if mark else ""
        problem = re.sub(r" '\w{2,}.*'", "", str(error.problem))  # it may quote a secret
        raise StartupError(f"{path}{line}: this is not YAML ({problem}); {_EXPECTED}") from None
    except (yaml.YAMLError, ValueError, TypeError, RecursionError) as error:
        raise StartupError(f"{path} is not usable YAML ({first_line(error)}); {_EXPECTED}") from None


def _options(
    path: str, loader: yaml.SafeLoader, root: yaml.MappingNode, vocabulary: Vocabulary, secrets: frozenset[str]
) -> Options:
    options = Options(vocabulary)
    lines: dict[tuple[str, str], int] = {}
    for key, node in root.value:
        line = key.start_mark.line + 1
        place = f"{path}, line {line}: "
        if not isinstance(key, yaml.ScalarNode):
            raise StartupError(f"{place}this is not a flag; {_EXPECTED}")
        spelling = key.value if key.value.startswith("-") else f"--{key.value}"
        name, _, keys = spelling.partition(".")
        flag = vocabulary.find(name)[0] or vocabulary.aliases.get(name[1:])
        if flag is None:
            unknown = re.split(r"[\s=:]", name)[0]  # what follows may be a secret
            raise StartupError(f"{place}there is no flag {vocabulary.describe_unknown(unknown)}")
        if flag == "--config":
            raise StartupError(f"{place}one file cannot include another; copy its lines here")
        if (first := lines.setdefault((flag, keys), line)) != line:
            raise StartupError(f"{place}{flag} is on line {first} too; keep one of the two")
        takes, source = vocabulary.flags[flag], place + flag
        if isinstance(node, yaml.MappingNode) and takes is not Takes.JSON:
            raise StartupError(f"{source} takes a plain value, and no keys of its own")
        items = node.value if isinstance(node, yaml.SequenceNode) else [node]
        values = [_text(loader, item, source) for item in items if not _is_null(item)]
        if values:
            options.add(spelling if vocabulary.find(name)[0] else spelling[1:], values, place)
        elif flag in secrets:
            raise StartupError(f"{source} is empty; give a value, or leave it out")
    return options


def _is_null(node: yaml.Node) -> bool:
    return isinstance(node, yaml.ScalarNode) and node.style is None and node.value in _NULLS


def _text(loader: yaml.SafeLoader, node: yaml.Node, source: str) -> str:
    if not isinstance(node, yaml.ScalarNode):
        return json.dumps(loader.construct_document(node), default=str)
    text = str(node.value)
    if not text.strip():
        raise StartupError(f"{source} is empty; give a value, or leave it out")
    if not node.tag.startswith("tag:yaml.org,"):
        raise StartupError(f"{source} starts with `!`, which YAML takes for a tag; put the value in quotes")
    if node.style is None and node.start_mark.line != node.end_mark.line:
        raise StartupError(f"{source} runs on into the next line; indent that line as this one, or quote the value")
    if node.style is None and text.startswith(("\u201c", "\u2018")):
        raise StartupError(f"{source} has typographic quotes, which would be part of the value; use plain ones")
    if text.startswith("${"):
        raise StartupError(f"{source} names a variable, and the file is not expanded; write the value itself")
    return text
