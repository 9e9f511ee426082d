from argparse import Namespace
from pathlib import Path

import pytest

from baton.cli import reference
from baton.cli.main import COMMANDS, build_parser
from baton.engine.settings import EngineSettings
from baton.router.settings import AccessSettings, HttpSettings, RouterSettings
from baton.runtime.flags import as_variables, given, read
from baton.runtime.startup import StartupError


def settings(group, *flags, **variables):
    return read(group, build_parser().parse_args(["serve", "model", *flags]), variables)


def test_a_flag_beats_its_variable_which_beats_the_default():
    http = settings(HttpSettings, "--port", "1", BATON_PORT="2", BATON_ROUTER_PROCESSES="3", BATON_HOST="")
    assert (http.port, http.router_processes, http.host) == (1, 3, "127.0.0.1")


@pytest.mark.parametrize("flags", [["a,b"], ["a, b,"], ['["a", "b"]'], ["a", "--api-key", "b"]])
def test_a_list_is_read_as_people_write_it(flags):
    access = settings(AccessSettings, "--api-key", *flags)
    assert access.api_key == ("a", "b")
    assert settings(AccessSettings, **as_variables(access)) == access


@pytest.mark.parametrize("flag", ["--api-key", "--admin-key", "--api-key-file"])
def test_an_empty_flag_does_not_switch_a_guard_off(flag):
    with pytest.raises(StartupError, match=f"{flag} is empty"):
        settings(AccessSettings, flag, "")


def test_settings_reach_a_child_unchanged():
    original = EngineSettings(max_model_len=77, dtype="float16", revision="--odd name")
    assert settings(EngineSettings, **as_variables(original)) == original


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"BATON_PORT": "70000"}, "BATON_PORT is '70000'; use a whole number from 0 to 65535"),
        ({"BATON_QUEUE_TIMEOUT": "nan"}, "use a number from 0 up"),
        ({"BATON_SPLIT": "never"}, "use one of auto, always"),
    ],
)
def test_a_bad_variable_is_named(variables, message):
    with pytest.raises(StartupError, match=message):
        settings(HttpSettings if "BATON_PORT" in variables else RouterSettings, **variables)


@pytest.mark.parametrize(
    "service", ["BATON", "BATON_HEALTH", "BATON_KV", "BATON_CONTROL", "BATON_ETCD", "BATON_ROUTER"]
)
def test_the_variables_of_a_kubernetes_service_set_nothing(service):
    address = "tcp://127.0.0.1:8000"
    links = {"SERVICE_HOST": "127.0.0.1", "SERVICE_PORT": "8000", "SERVICE_PORT_HTTP": "8000", "PORT": address}
    links |= {"PORT_8000_TCP": address, "PORT_8000_TCP_PORT": "8000", "PORT_8000_TCP_ADDR": "127.0.0.1"}
    variables = {f"{service}_{name}": value for name, value in links.items()}
    groups = {group for command in COMMANDS.values() for group in command.groups}
    assert [given(group, Namespace(), variables) for group in groups] == [{}] * len(groups)


def test_the_help_lists_the_bench_commands_without_their_settings():
    assert "bench simulate" in build_parser().format_help()


def test_the_settings_page_is_current():
    assert (Path(__file__).parents[2] / "docs/settings.md").read_text() == reference.page(), "run `make docs`"
