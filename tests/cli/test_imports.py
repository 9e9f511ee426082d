"""What a serving process has imported, seen in a fresh interpreter."""

import subprocess
import sys
from contextlib import ExitStack

BATON_WITH_MODULE_LIST = """
import sys, threading
from baton.cli.main import main

def list_modules():
    sys.stdin.readline()
    print(*list(sys.modules), flush=True)

threading.Thread(target=list_modules, daemon=True).start()
main()
"""


def test_a_router_and_a_real_worker_load_neither_the_benchmarks_nor_the_probe_server(tmp_path, tiny_model):
    with ExitStack() as stack:

        def start(*arguments):
            command = [sys.executable, "-c", BATON_WITH_MODULE_LIST, *arguments, "--state-dir", tmp_path]
            pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
            process = stack.enter_context(subprocess.Popen(command, text=True, **pipes))
            stack.callback(process.kill)
            return process

        worker = start("worker", "decode", tiny_model, "--kv-cache-tokens", "1024")
        router = start("router", "--port", "0")
        for process, ready in ((worker, "is ready"), (router, "ready to serve")):
            assert any(ready in line for line in process.stderr)
            print(file=process.stdin, flush=True)
            modules = set(process.stdout.readline().split())
            assert "baton.cli.main" in modules
            assert not modules & {"baton.benchmarks", "aiohttp.web"}
