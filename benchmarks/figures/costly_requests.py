"""Requests that cost a server as much as its limits allow, or more. `isolation.py` sends them."""

import json
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from baton.router.http.bodies import MAX_BODY_BYTES, MAX_JSON_ITEMS, MAX_JSON_PARTS
from baton.router.serving import limits

Json = dict[str, Any]
CHAT, COMPLETE, RESPOND = "/v1/chat/completions", "/v1/completions", "/v1/responses"
HELLO = [{"role": "user", "content": "Hello"}]


class Costly(NamedTuple):
    path: str
    body: Json
    status: int | None = 200
    """The status that the reply must have, or None if the client does not wait for it or several would do."""
    behaviour: Literal["reads", "hangs up", "never reads", "stops sending"] = "reads"
    header: str = ""

    def as_bytes(self, key: str) -> bytes:
        body = json.dumps({"max_tokens": 2} | self.body, separators=(",", ":")).encode()
        head = f"POST {self.path} HTTP/1.1\r\nhost: x\r\nauthorization: Bearer {key}\r\nx-filler: {self.header}\r\n"
        whole = f"{head}content-length: {len(body)}\r\n\r\n".encode() + body
        return whole[:-1] if self.behaviour == "stops sending" else whole


def chained_rules(count: int) -> str:
    return "start: r0\n" + "".join(f"r{n}: r{n + 1}\n" for n in range(count)) + f'r{count}: "a"'


def chained_gbnf(count: int) -> str:
    return "root ::= r0\n" + "".join(f'r{n} ::= "a" r{n + 1}\n' for n in range(count)) + f'r{count} ::= "a"'


def chained_references(count: int) -> Json:
    links = {f"d{n}": {"type": "array", "items": {"$ref": f"#/$defs/d{n + 1}"}} for n in range(count)}
    return {"$ref": "#/$defs/d0", "$defs": links | {f"d{count}": {"type": "integer"}}}


def strict_tools(count: int, properties: int) -> list[Json]:
    def tool(number: int) -> Json:
        fields = {f"f{number}_{n}": {"type": "string"} for n in range(properties)}
        schema = {"type": "object", "properties": fields}
        return {"type": "function", "function": {"name": f"tool_{number}", "strict": True, "parameters": schema}}

    return list(map(tool, range(count)))


def _structured(status: int | None = None, **constraint: object) -> Costly:
    return Costly(CHAT, {"messages": HELLO, "structured_outputs": constraint}, status)


def known_faults(letter_a: int) -> dict[str, Costly]:
    """Returns requests that would stall or crash an unguarded server. `letter_a` is the id of the token "a"."""
    digits, stops = "1234567890" * 3_000_000, ["a" * 999 + "b", *(f"{'a' * 900}{n}" for n in range(63))]
    endless = {"prompt": "a", "max_tokens": 8000, "ignore_eos": True}
    only_a = endless | {"max_tokens": 1200, "allowed_token_ids": [letter_a]}
    patterns = {"prompt": "a", "stop_regex": ["(?:[a-z]|1q){100000}"] * 16}
    return {
        "4,000 chained Lark rules": _structured(grammar=chained_rules(4000)),
        "2,000 chained $refs": _structured(json=chained_references(2000)),
        "A GBNF chain of 64 KB": _structured(grammar=chained_gbnf(3200))._replace(behaviour="hangs up"),
        "512 strict tools": Costly(CHAT, {"messages": HELLO, "tools": strict_tools(512, 40)}, None, "hangs up"),
        "16 huge stop patterns": Costly(COMPLETE, patterns, 400),
        "The same, hanging up": Costly(COMPLETE, patterns, None, "hangs up"),
        "An exponential stop pattern": Costly(
            COMPLETE, only_a | {"n": 20, "stop_regex": r"(a|aa|a?a)+\1b$"}, None, "hangs up"
        ),
        "64 stops that nearly match": Costly(COMPLETE, only_a | {"n": 60, "stop": stops}, None, "hangs up"),
        "30 MB of digits, truncated": Costly(COMPLETE, {"prompt": digits, "truncate_prompt_tokens": 100}, 400),
        "30 MB of digits to /tokenize": Costly("/tokenize", {"prompt": digits}, 400),
        "128 choices of a scored prompt": Costly(
            COMPLETE, {"prompt": [5] * 2000, "prompt_logprobs": 20, "n": 128}, 400
        ),
        "An unread stream of logprobs": Costly(
            COMPLETE, endless | {"stream": True, "logprobs": 20, "n": 8}, None, "never reads"
        ),
        "A 100 MB header": Costly(COMPLETE, {"prompt": "a"}, None, header="a" * 100_000_000),
        "A body that never ends": Costly(COMPLETE, {"prompt": digits}, None, "stops sending"),
        "490,000 allowed tokens, 60 times": Costly(
            COMPLETE, {"prompt": "a", "allowed_token_ids": [*range(49_000)] * 10, "n": 60}, 400
        ),
        "1,024 choices": Costly(COMPLETE, endless | {"prompt": ["a"] * 8, "n": 128}, None, "hangs up"),
    }


def near_limits(share: float) -> dict[str, Callable[[], Costly]]:
    """Returns, for each limit in docs/api.md, a builder of a request that is just under `share` of that limit."""

    def part(limit: int) -> int:
        return max(1, int(0.98 * share * limit))

    def chat(**fields: object) -> Costly:
        return Costly(CHAT, {"messages": HELLO, "truncate_prompt_tokens": 64} | fields)

    def complete(**fields: object) -> Costly:
        return Costly(COMPLETE, {"prompt": "a"} | fields)

    def described(size: int) -> Json:
        return {"type": "object", "description": "a" * size}

    ids, word = list(range(100, 40_100)), {"role": "user", "content": "word"}
    return {
        "Body": lambda: complete(user="a" * part(MAX_BODY_BYTES)),
        "JSON objects": lambda: complete(unknown=[{}] * part(MAX_JSON_PARTS)),
        "JSON items": lambda: complete(prompt=[1000] * part(MAX_JSON_ITEMS), truncate_prompt_tokens=64),
        "Prompt tokens": lambda: complete(
            prompt="1 " * (part(limits.MAX_PROMPT_TOKENS) // 2), truncate_prompt_tokens=64
        ),
        "Prompt characters": lambda: Costly(
            "/tokenize", {"prompt": " information" * (part(limits.MAX_PROMPT_CHARACTERS) // 12)}
        ),
        "Headers": lambda: complete()._replace(header="a" * part(64 << 10)),
        "Messages": lambda: chat(messages=[word] * part(10_000)),
        "A response's input": lambda: Costly(f"{RESPOND}/input_tokens", {"input": [word] * part(10_000)}),
        "Choices": lambda: complete(prompt=["a"] * 8, n=part(128)),
        "Stop strings": lambda: complete(stop=[f"{n:03}" * 333 for n in range(part(64))]),
        "Stop patterns": lambda: complete(stop_regex=[f"{n:03}x?" * 200 for n in range(part(16))]),
        "Allowed tokens": lambda: complete(allowed_token_ids=(ids * 13)[: part(500_000)]),
        "Choices times biases": lambda: complete(logit_bias=dict.fromkeys(ids, 1), n=part(25)),
        "Prompt logprobs": lambda: complete(
            prompt=[5] * 1000, prompt_logprobs=20, n=part(limits.MAX_PROMPT_LOGPROBS // 21_000)
        ),
        "Repeated prompts": lambda: complete(prompt=[5] * 2000, return_token_ids=True, n=part(128)),
        "A schema": lambda: _structured(200, json=described(part(1 << 20))),
        "A list of choices": lambda: _structured(None, choice=[f"option {n}" for n in range(part(60_000))]),
        "A regex": lambda: _structured(200, regex="|".join(f"w{n:03x}" for n in range(part(4000)))),
        "Tools": lambda: chat(tools=strict_tools(part(512), 1)),
        "Choices times custom_params": lambda: complete(custom_params=described(1_000_000), n=part(32)),
        "A template": lambda: chat(chat_template="{{ messages[0].content }} " * part(40_000))._replace(
            status=None  # on a slow machine, compiling so many expressions passes the limit on time
        ),
        "Tokens to detokenize": lambda: Costly("/detokenize", {"tokens": [1000] * part(2_000_000)}),
    }
