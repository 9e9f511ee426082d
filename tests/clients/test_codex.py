"""The real Codex CLI, set up as docs/responses.md says, against a model that says what the test tells it to.

Codex runs with its telemetry off, on a host that has no way out.
"""

import json
import os
import re
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest
from transformers import AutoTokenizer

from tests.support import processors, templates
from tests.support.cluster import MODEL, Cluster
from tests.support.hosts import Network
from tests.support.programs import npm_package
from tests.support.tiny_models import save_model

CODEX_VERSION = "0.177.4"
DOCS = (Path(__file__).parents[2] / "docs/responses.md").read_text().partition("## Codex")[2]
QUIET = """
[analytics]
enabled = false
[feedback]
enabled = false
[otel]
metrics_exporter = "none"
"""
PATCH = '*** Begin Patch\n*** Add File: tides.txt\n+Brest:\t"06:12" \\ é\n*** End Patch\n'


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, real_model):
    """Codex's prompts are long, so the model has a real tokenizer and a long context."""
    folder, tokenizer = tmp_path_factory.mktemp("codex"), AutoTokenizer.from_pretrained(real_model)
    tokenizer.chat_template = templates.source("qwen3")
    tokenizer.save_pretrained(save_model(folder / "model", vocab_size=len(tokenizer), max_position_embeddings=32768))
    with Cluster(folder, folder / "model") as running:
        running.tokenizer = tokenizer
        running.use(running.add_router(api_key="secret"), key="secret")
        yield running.with_workers("prefill", "decode", logits_processors=processors.FLAG)


@contextmanager
def relay(cluster, host, answers):
    """Passes Codex's requests on, each with the fields that script the next answer. Replies go back unchanged."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["content-length"])))
            tokens = cluster.tokenizer.encode(answers.pop(0), add_special_tokens=False)
            body["logits_processors"] = ["say", "save_prompt"]
            body["custom_params"] = {"tokens": tokens, "path": str(cluster.folder / "prompt")}
            headers = {name: value for name, value in self.headers.items() if name not in ("content-length", "host")}
            reply = cluster.http.post(self.path, json=body, headers=headers)
            self.send_response(reply.status_code)
            self.send_header("content-type", reply.headers["content-type"])
            self.end_headers()
            self.wfile.write(reply.content)

    with host.entered():
        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    with server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server.server_port
        server.shutdown()


def from_the_docs(language):
    return re.search(rf"```{language}\n(.*?)```", DOCS, re.DOTALL)[1].replace("Qwen/Qwen3-32B", MODEL)


@pytest.fixture
def codex(cluster, tmp_path):
    program = npm_package("@openai/codex", CODEX_VERSION) / "bin/codex.js"
    home, project, answers = tmp_path / "home", tmp_path / "project", []
    for folder in (home, project):
        folder.mkdir()

    def run(*arguments, says):
        """Returns the items that Codex has completed, and the prompt of its last request."""
        answers[:] = says
        command = ["node", program, "exec", "--json", "--strict-config", "--skip-git-repo-check", *arguments]
        variables = {"PATH": os.environ["PATH"], "HOME": home, "CODEX_HOME": home, "BATON_API_KEY": "secret"}
        done = subprocess.run(
            command, cwd=project, env=variables, input="", capture_output=True, text=True, preexec_fn=host.join
        )
        assert (done.returncode, answers) == (0, []), done.stdout + done.stderr
        events = map(json.loads, done.stdout.splitlines())
        items = {event["item"]["type"]: event["item"] for event in events if event["type"] == "item.completed"}
        return items, cluster.tokenizer.decode(json.loads((cluster.folder / "prompt").read_text()))

    def describe_model(**fields):
        (described,) = json.loads(from_the_docs("json"))["models"]
        (home / "baton-models.json").write_text(json.dumps({"models": [described | fields]}))

    with Network() as network, relay(cluster, host := network.add_host("codex"), answers) as port:
        server = f'command = "{sys.executable}"\nargs = ["{Path(__file__).with_name("tides_mcp.py")}"]\nrequired = true'
        settings = from_the_docs("toml").replace(":8000/", f":{port}/")
        own = 'check_for_update_on_startup = false\nsandbox_mode = "workspace-write"\n'
        (home / "config.toml").write_text(f"{own}{settings}{QUIET}[mcp_servers.harbour]\n{server}\n")
        describe_model()
        yield SimpleNamespace(run=run, describe_model=describe_model, project=project)


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"


def test_an_mcp_tool_then_a_patch_in_a_resumed_session(codex):
    asking = "<think>\nI need the tide.\n</think>\n\n" + call("mcp__harbour__tide", port="Brest")
    items, prompt = codex.run("When is high water in Brest?", says=[asking, "At 06:12."])
    assert (items["mcp_tool_call"]["status"], items["agent_message"]["text"]) == ("completed", "At 06:12.")
    assert all(
        text in prompt for text in ("The tide at a port", "I need the tide.", "High water in Brest is at 06:12.")
    )

    items, prompt = codex.run("resume", "--last", "Write that down.", says=[call("apply_patch", input=PATCH), "Done."])
    assert (items["file_change"]["status"], items["agent_message"]["text"]) == ("completed", "Done.")
    assert (codex.project / "tides.txt").read_text() == 'Brest:\t"06:12" \\ é\n'
    assert all(
        text in prompt for text in ("When is high water", "High water in Brest", "At 06:12.", "Write that down.")
    )


def test_an_mcp_tool_that_a_search_has_to_find(codex):
    codex.describe_model(supports_search_tool=True)
    says = [call("tool_search", query="tide"), call("mcp__harbour__tide", port="Cork"), "At 06:12."]
    items, prompt = codex.run("When is high water in Cork?", says=says)
    assert items["mcp_tool_call"]["status"] == "completed"
    assert "You can now call: mcp__harbour__tide" in prompt and "High water in Cork" in prompt
