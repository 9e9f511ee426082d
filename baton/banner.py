"""What `baton serve` prints once it is ready."""

import json
import shlex

from baton.settings import PoolSettings
from metadata.settings import MetadataSettings


def banner(
    url: str, model: str, pools: PoolSettings, metadata: MetadataSettings, needs_key: bool, seconds: float
) -> str:
    question = [{"role": "user", "content": "What is the capital of France?"}]
    body = json.dumps({"model": model, "messages": question, "temperature": 0, "max_tokens": 64})
    key = ' -H "authorization: Bearer $BATON_API_KEY"' if needs_key else ""
    return f"""
Baton is ready at {url} after {seconds:.1f} s
  model    {model}
  workers  {pools.prefill} prefill, {pools.decode} decode
  watch    {url}/ui
  state    {metadata.state_dir}

{"Put a key in BATON_API_KEY, and try" if needs_key else "Try"} it with `baton chat --url {url}`, or:

  curl {url}/v1/chat/completions -H 'content-type: application/json'{key} \\
    -d {shlex.quote(body)}

Ctrl-C stops everything.
"""
