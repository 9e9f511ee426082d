"""Clients that keep asking, and compare every answer with its undisturbed one."""

import random
import threading
from collections import Counter

import httpx

from tests.support.cluster import essence, events, request
from tests.support.engines import random_tokens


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


class Traffic:
    def __init__(self, urls, bodies, seed, clients):
        self._urls = urls
        self._http = httpx.Client(timeout=180, limits=httpx.Limits(max_connections=None))
        self._cases = [(body, self._ask(urls[0], body)) for body in bodies]
        self._stopping = threading.Event()
        self._lock = threading.Lock()
        self._clients = [threading.Thread(target=self._client, args=[f"{seed} {n}"]) for n in range(clients)]
        self.counts = Counter()
        self.problems = []

    def _ask(self, url, body):
        reply = self._http.post(f"{url}/v1/completions", json=body)
        assert reply.status_code == 200, reply.text
        return essence([reply.json()])

    def _client(self, seed):
        rng = random.Random(seed)
        while not self._stopping.is_set():
            try:
                outcome = self._one(rng)
            except (AssertionError, httpx.HTTPError) as error:
                self.problems.append(repr(error)[:500])
                return
            with self._lock:
                self.counts[outcome] += 1

    def _one(self, rng):
        (body, expected), url = rng.choice(self._cases), rng.choice(self._urls)
        body = body | {"cache_salt": rng.choice(["", str(rng.random())]), "priority": rng.randint(0, 1)}
        (manner,) = rng.choices(["whole", "streamed", "abandoned"], [3, 6, 1])
        if manner == "whole":
            answer = self._ask(url, body)
        else:
            body |= {"stream": True, "stream_options": {"include_usage": True}}
            with self._http.stream("POST", f"{url}/v1/completions", json=body) as reply:
                if manner == "abandoned":
                    assert "error" not in next(events(reply))
                    return manner
                answer = essence(events(reply))
        assert answer == expected, f"the request with seed {body['seed']} got another answer"
        return "answered"

    def __enter__(self):
        for client in self._clients:
            client.start()
        return self

    def __exit__(self, *_):
        self._stopping.set()
        for client in self._clients:
            client.join()
        self._http.close()
