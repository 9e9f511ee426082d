import json
import subprocess
from pathlib import Path

from tests.support.cluster import MODEL
from tests.support.programs import program


def test_the_jdks_own_client_which_offers_http2_with_every_request(cluster):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    ask = {"model": MODEL, "messages": messages, "temperature": 0, "max_tokens": 20}
    bodies = [json.dumps(ask), json.dumps(ask | {"stream": True})]
    command = [program("java"), Path(__file__).with_name("Ask.java"), f"{cluster.url}/chat/completions", *bodies]
    whole, *events = subprocess.run(command, capture_output=True, check=True, text=True).stdout.splitlines()
    answer = json.loads(whole)["choices"][0]["message"]["content"]
    chunks = [json.loads(line.removeprefix("data: ")) for line in events if line.startswith("data: {")]
    assert "Paris" in answer
    assert "".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks) == answer
