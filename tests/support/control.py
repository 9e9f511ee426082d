"""Plays the router's part towards one real worker, so that a test decides the order of events."""

import msgspec
import zmq

from baton.protocol.fragments import Fragment, Reassembly
from baton.protocol.jobs import Token
from baton.protocol.messages import Hello, Report, ToRouter
from baton.protocol.workers import WorkerInfo
from tests.support.processes import wait_for


def listed(cluster, worker):
    entry = cluster.state_dir / "workers" / f"{worker.id}.json"
    wait_for(entry.exists, "the worker to register")
    return msgspec.json.decode(entry.read_bytes(), type=WorkerInfo)


class Control:
    def __init__(self, info, worker_id=None):
        self.info = info
        self.socket = zmq.Context.instance().socket(zmq.DEALER)
        self.socket.linger = 0
        self.socket.connect(info.address)
        self._events = []
        self._load = None
        self.send(Hello(worker_id or info.id))

    def send(self, message):
        self.socket.send(msgspec.msgpack.encode(message))

    def _receive(self):
        frames = self.socket.recv_multipart(copy=False)
        if not (fragment := Fragment.of(frames)):
            return frames[0].buffer
        reassembly = Reassembly(fragment.total)
        while (whole := reassembly.add(fragment)) is None:
            fragment = Fragment.of(self.socket.recv_multipart(copy=False))
        return whole

    def _read(self):
        while self.socket.poll(0):
            report = msgspec.msgpack.decode(self._receive(), type=ToRouter)
            if isinstance(report, Report):
                self._events += report.events
                self._load = report.load

    @property
    def load(self):
        wait_for(lambda: self._read() or self._load, "a report")
        self._read()
        return self._load

    def events(self, job_id):
        self._read()
        return [event for event in self._events if event.job_id == job_id]

    def offer(self, message):
        """Returns the worker's reply."""
        earlier = len(self.events(message.job.id))
        self.send(message)
        return wait_for(lambda: self.events(message.job.id)[earlier:], "an answer")[0]

    def tokens(self, job_id):
        return [event for event in self.events(job_id) if isinstance(event, Token)]

    def samples(self, job_id):
        """Waits for the whole answer."""
        wait_for(lambda: any(token.finish for token in self.tokens(job_id)), f"the end of {job_id}")
        return [token.sample for token in self.tokens(job_id)]

    def wait_until_idle(self):
        wait_for(lambda: not (self.load.kv_blocks_held or self.load.waiting or self.load.running), "an idle worker")
