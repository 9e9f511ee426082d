"""The `baton` command. A command's code is imported only once it is chosen, so the router never loads torch."""

import argparse
import os
import sys
from importlib import import_module
from importlib.metadata import version
from typing import NamedTuple, NoReturn

from baton import lifeline
from baton.flags import add_flags
from baton.settings import ChatSettings, ClientSettings, LogSettings, PoolSettings, StatusSettings
from decode_worker.settings import DecodeSettings
from engine.settings import EngineSettings
from metadata.settings import MetadataSettings
from protocol.settings import ClusterSettings
from protocol.startup import StartupError
from router.settings import AccessSettings, HttpSettings, RouterSettings, StoreSettings
from worker.settings import WorkerSettings


class Command(NamedTuple):
    summary: str
    groups: tuple[type, ...]
    hidden: frozenset[str] = frozenset()


TITLES: dict[type, str] = {
    PoolSettings: "Pools",
    HttpSettings: "HTTP",
    AccessSettings: "Access",
    RouterSettings: "Routing",
    StoreSettings: "Stored responses",
    EngineSettings: "Engine",
    WorkerSettings: "Workers",
    DecodeSettings: "Decode workers",
    MetadataSettings: "Membership",
    ClusterSettings: "Cluster",
    LogSettings: "Logging",
    ClientSettings: "Client",
    ChatSettings: "Chat",
    StatusSettings: "Status",
}
_ROUTER = HttpSettings, AccessSettings, RouterSettings, StoreSettings
_MEMBER = MetadataSettings, ClusterSettings, LogSettings
_WORKER = EngineSettings, WorkerSettings, DecodeSettings
COMMANDS = {
    "serve": Command(
        "Run a router and workers on this machine",
        (PoolSettings, *_ROUTER, *_WORKER, *_MEMBER),
        hidden=frozenset({"core_share", "min_workers", "control_port", "kv_port", "health_port"}),
    ),
    "router": Command("Run one router; it learns its models from the workers", (*_ROUTER, *_MEMBER)),
    "worker": Command("Run one worker", (*_WORKER, *_MEMBER)),
    "status": Command("Show a live table of the cluster", (ClientSettings, StatusSettings)),
    "chat": Command("Talk to a running server in the terminal", (ClientSettings, ChatSettings)),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"baton: {message}; see `{self.prog} --help`\n")


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="baton", description="Serve a language model, with prefill and decode on separate workers.")
    parser.add_argument("--version", action="version", version=version("baton-serve"))
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, command in COMMANDS.items():
        sub = commands.add_parser(
            name,
            help=command.summary,
            description=command.summary + ".",
            epilog="Every flag has a variable: --some-flag is BATON_SOME_FLAG. The flag wins.",
            usage=f"baton {name}{' ROLE' * (name == 'worker')}{' MODEL' * (name in ('serve', 'worker'))} [flags]",
            allow_abbrev=False,
        )
        if name == "worker":
            sub.add_argument("role", choices=["prefill", "decode"], metavar="ROLE", help="prefill or decode")
        if name in ("serve", "worker"):
            sub.add_argument("model", metavar="MODEL", help="A Hugging Face name or a folder")
        for group in command.groups:
            add_flags(sub, TITLES[group], group, command.hidden)
    return parser


def main() -> None:
    lifeline.attach()
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    parser = build_parser()
    flags, unknown = parser.parse_known_args()
    if unknown:  # only flags are repeated, because a mistyped one's value may be a secret
        named = [word.partition("=")[0] for word in unknown if word.startswith("--")]
        parser.error(f"unrecognized arguments: {' '.join(named) or f'{len(unknown)} too many'}")
    try:
        import_module(f"baton.commands.{flags.command}").run(flags)
    except StartupError as error:
        lifeline.report(str(error))
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:  # as after `| head`; a normal exit would try to write the rest
        os._exit(141)
