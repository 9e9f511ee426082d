"""What `baton serve` prints once it is ready."""

import json
import shlex

from baton.launch.pools import Pool
from baton.metadata.settings import MetadataSettings
from baton.protocol.model_spec import ModelSpec
from baton.protocol.workers import MediaRole, ModelTask

_QUESTION = "What is the capital of France?"
_EXAMPLES: dict[ModelTask, tuple[str, dict[str, object]]] = {
    "generate": (
        "chat/completions",
        {"messages": [{"role": "user", "content": _QUESTION}], "temperature": 0, "max_tokens": 64},
    ),
    "embed": ("embeddings", {"input": _QUESTION}),
    "score": ("rerank", {"query": _QUESTION, "documents": ["Lyon lies on two rivers.", "France is ruled from Paris."]}),
}


def banner(
    url: str,
    model: str,
    task: ModelTask,
    media: dict[MediaRole, str],
    sizes: dict[Pool, int],
    metadata: MetadataSettings,
    needs_key: bool,
    seconds: float,
    notes: list[str],
    recorded: ModelSpec,
) -> str:
    route, fields = _EXAMPLES[task]
    body, chat = json.dumps({"model": model} | fields), f" `baton chat --url {url}`, or" if task == "generate" else ""
    key = ' -H "authorization: Bearer $BATON_API_KEY"' if needs_key else ""
    names = [model] if model else []
    names += [f"{name} ({role})" for role, name in media.items()]
    example = f"""it with{chat}:

  curl {url}/v1/{route} -H 'content-type: application/json'{key} \\
    -d {shlex.quote(body)}"""
    remarks = "".join(f"\n{note}" for note in notes) + ("\n" if notes else "")
    return f"""
Baton is ready at {url} after {seconds:.1f} s
  model    {", ".join(names)}{_recorded_lines(recorded)}
  workers  {", ".join(f"{size} {pool}" for pool, size in sizes.items() if size or (model and task == "generate"))}
  watch    {url}/ui
  state    {metadata.state_dir}
{remarks}
{"Put a key in BATON_API_KEY, and try" if needs_key else "Try"} {example if model else f"the routes at {url}/docs."}

Ctrl-C stops everything.
"""


def _recorded_lines(spec: ModelSpec) -> str:
    """Lists what earlier calls of the admin routes have changed, since the command line does not show that."""
    lines = []
    if spec.weights:
        lines.append(f"weights  version {spec.weights.name}, from {spec.weights.source.path}")
    for name, source in spec.adapters.items():
        lines.append(f"adapter  {name}, from {source.path}" if source else f"adapter  {name} is unloaded")
    if spec.released:
        lines.append("memory   is released, so requests wait; POST /resume_memory")
    return "".join(f"\n  {line}" for line in lines)
