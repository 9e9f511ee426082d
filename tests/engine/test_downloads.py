"""Which of a repository's files are downloaded, from a stand-in for the hub on loopback."""

import json
import os
import subprocess
import sys
import threading
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

COMMIT = "c0ffee" * 6 + "0000"
SHARDS = ["model-1.safetensors", "mtp.safetensors", "parts/[a].safetensors"]
WANTED = {
    "config.json": json.dumps({"architectures": ["LlamaForCausalLM"]}),
    "model.safetensors.index.json": json.dumps({"weight_map": dict(zip("abc", SHARDS, strict=True))}),
    "additional_chat_templates/tool_use.jinja": "{{ messages }}",
    "tekken.json": "{}",
} | {name: name for name in SHARDS}
FILES = WANTED | {name: name for name in ("consolidated.safetensors", "original/config.json", "onnx/model.safetensors")}


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        path = unquote(urlsplit(self.path).path)
        if "/resolve/" in path:
            body = FILES[path.split("/", 5)[5]]
        elif "/tree/" in path:
            entries = [(name, text.encode()) for name, text in FILES.items()]
            body = json.dumps(
                [{"type": "file", "path": n, "size": len(b), "oid": sha1(b).hexdigest()} for n, b in entries]
            )
        else:
            body = json.dumps({"id": "team/model", "sha": COMMIT, "siblings": [{"rfilename": name} for name in FILES]})
        self.send_response(200)
        self.send_header("x-repo-commit", COMMIT)
        self.send_header("etag", sha1(body.encode()).hexdigest())
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD().encode())


@pytest.fixture
def download(tmp_path):
    def download(weights, **variables):
        script = f"from baton.engine.checkpoint.files import fetch; print(fetch('team/model', None, {weights}))"
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        variables |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path)}
        variables |= {"HF_HUB_DISABLE_TELEMETRY": "1", "no_proxy": "127.0.0.1"}
        folder = Path(
            subprocess.check_output([sys.executable, "-c", script], env=inherited | variables, text=True).strip()
        )
        return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield download
        server.shutdown()


def test_the_files_that_the_index_names_and_the_named_templates_are_downloaded(download):
    assert download(weights=False) == WANTED.keys() - SHARDS
    assert download(weights=True) == WANTED.keys()
    assert download(weights=True, HF_HUB_OFFLINE="1") == WANTED.keys()
