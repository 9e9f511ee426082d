"""Rewrites a command's words, and its `--config` file, as the plain flags that the parser takes."""

from typing import NamedTuple

from baton.cli.config_file import read_config
from baton.cli.options import Option, Takes, Vocabulary, split_words
from baton.cli.vllm import translation
from baton.cli.vllm.table import ALIASES
from baton.protocol.workers import MEDIA_ROLES
from baton.runtime.flags import Setting
from baton.runtime.startup import StartupError


class CommandLine(NamedTuple):
    words: list[str]
    variables: dict[str, str]
    """The environment variables that the flags stand for."""
    notes: list[str]
    """Lines for the log, about flags that were not needed."""


def rewrite(words: list[str], settings: list[Setting], num_arguments: int, takes_vllm_flags: bool) -> CommandLine:
    """`words` are those after the command's name, and `settings` are those that it has flags for."""
    own = {setting.flag: setting for setting in settings}
    vocabulary = _vocabulary(settings, takes_vllm_flags)
    arguments, given = split_words(words, vocabulary, num_arguments)
    if takes_vllm_flags and len(arguments) == 1:
        if (named := given.by_flag.get("--model")) and list(named.values) != arguments:
            raise StartupError("MODEL and --model name two models; give one of them")
        given.add("--model", [arguments.pop()])
    if config := given.by_flag.get("--config"):
        if len(config.values) > 1:
            raise StartupError("--config is given more than once; put all the flags in one file")
        secrets = frozenset(setting.flag for setting in settings if setting.secret)
        given = given.over(read_config(config.values[0], vocabulary, secrets))
    options = {flag: option for flag, option in given.by_flag.items() if flag != "--config"}
    result = translation.translate(options) if takes_vllm_flags else translation.Translated(options)
    if takes_vllm_flags and (model := result.options.pop("--model", None)):
        arguments = [*model.values, *arguments]
    flags = [_plain(option, own[flag]) for flag, option in result.options.items()]
    return CommandLine([*arguments, *flags], result.variables, result.notes)


def _vocabulary(settings: list[Setting], takes_vllm_flags: bool) -> Vocabulary:
    flags = {setting.flag: _takes(setting) for setting in settings} | {"--config": Takes.ONE}
    lists = frozenset({"--config", *(setting.flag for setting in settings if setting.is_list)})
    if takes_vllm_flags:
        instead_of_model = frozenset({"--config", *(f"--{role}-model" for role in MEDIA_ROLES)})
        return Vocabulary(flags, lists, instead_of_model=instead_of_model).including(translation.VOCABULARY)
    hints = dict.fromkeys([*translation.VOCABULARY.flags, *ALIASES], "it is for `baton serve`")
    return Vocabulary(flags, lists, hints=hints)


def _takes(setting: Setting) -> Takes:
    if setting.kind is bool:
        return Takes.NOTHING
    return Takes.MANY if setting.is_list else Takes.ONE


def _plain(option: Option, setting: Setting) -> str:
    """Checks the value here, where the message can still name the file and line that it came from."""
    text = ",".join(option.values)
    value = setting.parse(text, option.source)
    if setting.kind is bool:
        return option.flag if value else f"--no-{option.flag.removeprefix('--')}"
    return f"{option.flag}={text}"
