"""Sends streaming requests to any OpenAI-compatible server, and records when each chunk of an answer arrives."""

import time
from contextlib import suppress
from typing import Any

import aiohttp
import msgspec
from msgspec import Struct

from baton.benchmarks.results import Observation
from baton.benchmarks.settings import LoadSettings
from baton.runtime.startup import StartupError, first_line

Message = dict[str, str]
ENDED_EARLY = "the stream ended early"


class _Delta(Struct):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[msgspec.Raw] | None = None


class _Choice(Struct):
    text: str | None = None
    delta: _Delta | None = None
    finish_reason: str | None = None


class _Details(Struct):
    cached_tokens: int | None = None


class _Usage(Struct):
    prompt_tokens: int = 0
    completion_tokens: int = 0
    prompt_tokens_details: _Details | None = None


class _Chunk(Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


_decode = msgspec.json.Decoder(_Chunk).decode


class _RequestFailed(Exception):
    """A request failed. The message is the cause under which the failure is counted."""


class Client:
    """Sends requests for one model to the completions route, or with `chats` to the chat route."""

    def __init__(self, url: str, settings: LoadSettings, model: str, chats: bool) -> None:
        self._url = f"{url}/v1/chat/completions" if chats else f"{url}/v1/completions"
        self._chats = chats
        self._timeout = settings.request_timeout
        self._headers = {"content-type": "application/json"}
        if settings.api_key:
            self._headers["authorization"] = f"Bearer {settings.api_key[0]}"
        self._fields = {"model": model, "temperature": settings.temperature, "top_k": settings.top_k}
        self._fields |= {"ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
        try:
            self._extra = msgspec.json.decode(settings.extra_body or "{}", type=dict[str, Any])
        except msgspec.DecodeError as error:
            raise StartupError(f"--extra-body is not a JSON object ({error}); correct it") from None

    def session(self) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            headers=self._headers,
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),  # shorter than servers keep a connection
            timeout=aiohttp.ClientTimeout(sock_connect=self._timeout, sock_read=self._timeout),
            trust_env=True,
        )

    async def ask(
        self, http: aiohttp.ClientSession, messages: list[Message], length: int, observation: Observation
    ) -> str:
        """Sends one request for `length` tokens, fills in `observation` as the answer streams, and returns its text."""
        prompt = {"messages": messages} if self._chats else {"prompt": "".join(m["content"] for m in messages)}
        body = {**self._fields, **prompt, "max_tokens": length, **self._extra}
        data = msgspec.json.encode({name: value for name, value in body.items() if value is not None})
        pieces: list[str] = []
        try:
            async with http.post(self._url, data=data, allow_redirects=False) as reply:
                if reply.status != 200:
                    raise _RequestFailed(f"status {reply.status}: {_error_message(await reply.content.read(1 << 16))}")
                await self._read(reply, pieces, observation)
        except _RequestFailed as error:
            observation.error = str(error)[:200]
        except TimeoutError:
            observation.error = f"silent for {self._timeout:g} s"
        except msgspec.DecodeError:
            observation.error = "an event is not an OpenAI chunk"
        except (aiohttp.ClientError, OSError, ValueError) as error:
            observation.error = first_line(error)[:200]
        observation.output_tokens = observation.output_tokens or len(observation.times)  # if there was no usage
        return "".join(pieces)

    async def _read(self, reply: aiohttp.ClientResponse, pieces: list[str], observation: Observation) -> None:
        rest, ended = b"", False
        async for data in reply.content.iter_any():
            now = time.perf_counter()
            *lines, rest = (rest + data).split(b"\n")
            for line in lines:
                if line.startswith(b"data:"):
                    event = line[5:].strip()
                    if event == b"[DONE]" or _record_chunk(_decode(event), now, pieces, observation):
                        ended = True
        if not ended or not observation.times:
            raise _RequestFailed(ENDED_EARLY if observation.times else "the reply was not a stream of tokens")


def _record_chunk(chunk: _Chunk, now: float, pieces: list[str], observation: Observation) -> bool:
    """Records a chunk's text, arrival time and usage. Returns whether the answer ends with this chunk."""
    if chunk.error:
        raise _RequestFailed(f"in the stream: {_error_message(msgspec.json.encode({'error': chunk.error}))}")
    if usage := chunk.usage:
        observation.input_tokens = usage.prompt_tokens or observation.input_tokens
        observation.output_tokens = usage.completion_tokens
        observation.cached_tokens = (usage.prompt_tokens_details or _Details()).cached_tokens or 0
    if not chunk.choices:
        return False
    choice = chunk.choices[0]
    delta = choice.delta or _Delta()
    if text := choice.text or delta.content:
        pieces.append(text)
    # A first token may have no text. But a chat's opening chunk, with only the role, may come before any token.
    is_first = not observation.times and (choice.delta is None or choice.finish_reason)
    if text or is_first or delta.reasoning_content or delta.reasoning or delta.tool_calls:
        observation.times.append(now)
    return choice.finish_reason is not None


def _error_message(body: bytes) -> str:
    with suppress(ValueError, TypeError, KeyError, RecursionError):
        error = msgspec.json.decode(body)["error"]
        return str(error if isinstance(error, str) else error["message"])
    return " ".join(body.decode(errors="replace").split())
