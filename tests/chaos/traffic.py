"""Clients that keep asking, and compare every answer with its undisturbed one."""

import random
import threading
from collections import Counter

import httpx
import openai

from tests.batches.client import finish, line, submit
from tests.support.cluster import essence, events, request
from tests.support.engines import random_tokens

EMBEDDER = "embedder"


def mixed_requests(rng, count):
    stems = [[], random_tokens(300, "short stem"), random_tokens(900, "long stem")]
    return [
        request(
            rng.choice(stems) + random_tokens(rng.choice([3, 40, 200, 700]), number),
            max_tokens=rng.choice([1, 30, 150, 500]),
            seed=number,
            **rng.choice([{}, {"temperature": 0}, {"top_k": 40, "top_p": 0.9}, {"stop": ["fox", "dog"]}]),
        )
        for number in range(count)
    ]


def embedding_requests(rng, count):
    texts = ([random_tokens(rng.randint(1, 100), rng.random()) for _ in range(size)] for size in range(1, 9 * count, 9))
    return [{"model": EMBEDDER, "input": each, "encoding_format": "base64"} for each in texts]


def route_of(body):
    return "/v1/embeddings" if "input" in body else "/v1/completions"


def essence_of(reply):
    return reply.get("data") or essence([reply])


class Traffic:
    def __init__(self, urls, bodies, seed, clients):
        self._urls = urls
        self._http = httpx.Client(timeout=180, limits=httpx.Limits(max_connections=None))
        self._cases = [(body, self._ask(urls[0], body)) for body in bodies]
        self._stopping = threading.Event()
        self._lock = threading.Lock()
        tasks = [*[self._one] * clients, self._one_batch]
        self._clients = [threading.Thread(target=self._client, args=[f"{seed} {n}", t]) for n, t in enumerate(tasks)]
        self.counts = Counter()
        self.problems = []

    def _ask(self, url, body):
        reply = self._http.post(url + route_of(body), json=body)
        assert reply.status_code == 200, reply.text
        return essence_of(reply.json())

    def _client(self, seed, task):
        rng = random.Random(seed)
        while not self._stopping.is_set():
            try:
                outcome = task(rng)
            except (AssertionError, httpx.HTTPError, openai.APIError) as error:
                self.problems.append(repr(error)[:500])
                return
            with self._lock:
                self.counts[outcome] += 1

    def _one(self, rng):
        (body, expected), url = rng.choice(self._cases), rng.choice(self._urls)
        body = body | {"cache_salt": rng.choice(["", str(rng.random())]), "priority": rng.randint(0, 1)}
        (manner,) = rng.choices(["whole", "streamed", "abandoned"], [3, 6, 1])
        if manner == "whole" or "input" in body:
            answer = self._ask(url, body)
        else:
            body |= {"stream": True, "stream_options": {"include_usage": True}}
            with self._http.stream("POST", f"{url}/v1/completions", json=body) as reply:
                if manner == "abandoned":
                    assert "error" not in next(events(reply))
                    return manner
                answer = essence(events(reply))
        assert answer == expected, f"the request with seed {body.get('seed')} got another answer"
        return "embedded" if "input" in body else "answered"

    def _one_batch(self, rng):
        """A batch gets only what the other clients leave, so it may end only once they have stopped."""
        route = rng.choice(["/v1/completions", "/v1/embeddings"])
        cases = rng.choices([each for each in self._cases if route_of(each[0]) == route], k=6)
        with openai.OpenAI(base_url=f"{rng.choice(self._urls)}/v1", api_key="none", max_retries=0) as client:
            batch = submit(client, [line(number, body, route) for number, (body, _) in enumerate(cases)], route)
            _, output, errors = finish(client, batch, 3600)
        assert not errors, errors
        assert [essence_of(each["response"]["body"]) for each in output] == [expected for _, expected in cases]
        return "batches"

    def __enter__(self):
        for client in self._clients:
            client.start()
        return self

    def __exit__(self, *_):
        self._stopping.set()
        for client in self._clients:
            client.join()
        self._http.close()
