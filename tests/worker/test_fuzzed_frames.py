"""A real worker outlives any frame, whether a stranger made it or a peer that has gone wrong."""

import socket
from contextlib import suppress
from itertools import count

import pytest
import zmq
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st
from msgspec import msgpack, structs

from baton.kv_transfer.interface import Segment
from baton.kv_transfer.messages import InlineSegment
from baton.protocol.jobs import Job, Sample, SamplingParams, Token
from baton.protocol.messages import (
    Backlog,
    Cancel,
    Decode,
    EncodeLocally,
    Hello,
    PauseAck,
    RpcRequest,
    RunningReply,
    StoreTimeline,
    Task,
)
from tests.support.cluster import Cluster
from tests.support.control import Control, listed
from tests.support.engines import job, random_tokens
from tests.support.fuzzing import damaged, values
from tests.support.processes import free_ports, wait_for

NUMBERS = count()
fuzzing = settings(max_examples=100, phases=[Phase.explicit, Phase.generate])  # a dead worker cannot help to shrink


@pytest.fixture
def worker(new_cluster):
    process = new_cluster.add_worker("decode")
    control = Control(listed(new_cluster, process))
    control.process = process
    before = answer(control)
    yield control
    assert answer(control) == before
    control.wait_until_idle()


def answer(control):
    """Waiting for one also gives the jobs before it their steps."""
    each = job(random_tokens(20, 0), 3, id=f"check {next(NUMBERS)}")
    control.send(Decode(each))

    def finished():
        assert control.process.alive and "Traceback" not in control.process.log, control.process.log[-1500:]
        return len(control.tokens(each.id)) == 3

    wait_for(finished, "an answer")
    return control.samples(each.id)


def changes(kind, but=()):
    """New values for one or two fields of a struct."""
    fields = [st.tuples(st.just(f.name), values(f.type)) for f in structs.fields(kind) if f.name not in but]
    return st.lists(st.one_of(fields), min_size=1, max_size=2).map(dict)


def test_a_job_with_any_values_harms_no_other(worker):
    usual_jobs = st.sampled_from([job([5, 6, 7], 3), job([5, 6, 7], 3, beams=2, logprobs=4)])
    case = st.tuples(usual_jobs, changes(SamplingParams), st.just({}) | changes(Job, but=("id", "sampling")))

    @settings(fuzzing, max_examples=60)
    @given(st.lists(case, min_size=8, max_size=8))
    @example([(job([5], 3), {"temperature": 1e39}, {}), (job([5], 3, beams=2), {"length_penalty": -1e39}, {})])
    def check(cases):
        ids = [str(next(NUMBERS)) for _ in cases]
        for job_id, (usual, sampling, rest) in zip(ids, cases, strict=True):
            sampling = structs.replace(usual.sampling, **sampling)
            worker.send(Decode(structs.replace(usual, id=job_id, sampling=sampling, **rest)))
        answer(worker)
        for job_id in ids:
            worker.send(Cancel(job_id))

    check()


def test_no_other_control_message_harms_a_worker(worker):
    kinds = RpcRequest | Backlog | Cancel | PauseAck | EncodeLocally | Hello | StoreTimeline | RunningReply | Task
    messages = values(kinds)
    # A flip is obeyed, and a check would look for a checkpoint on the network.
    harmless = messages.filter(lambda m: type(getattr(m, "question", m)).__name__ not in ("Flip", "CheckWeights"))

    @settings(fuzzing, max_examples=40)
    @given(st.lists(harmless, max_size=6))
    def check(messages):
        for message in messages:
            worker.send(message)
        answer(worker)

    check()


def test_the_token_that_comes_with_kv_may_have_any_values(worker):
    @settings(fuzzing, max_examples=60)
    @given(changes(Sample), changes(Token, but=("sample", "position")), st.sampled_from([0, 2]))
    @example({"alternatives": ((2**31 - 1, -1.0),)}, {}, 2)
    def check(sample, rest, beams):
        each = job([5, 6, 7], 3, id=str(next(NUMBERS)), beams=beams, logprobs=4)
        ticket = worker.offer(Decode(each, local_tokens=0)).ticket
        token = structs.replace(Token(each.id, 0, structs.replace(Sample(5, -1.0), **sample), None, 0), **rest)
        with zmq.Context.instance().socket(zmq.DEALER) as kv:
            kv.connect(ticket.address)
            parcel = InlineSegment(0, Segment(ticket.secret, 0, 1, token))
            kv.send_multipart([msgpack.encode(parcel), bytes(worker.info.kv_block_bytes)])
            kv.send(msgpack.encode(InlineSegment(1, Segment(b"", 0, 1))))
            assert kv.poll(20_000)
        answer(worker)
        worker.send(Cancel(each.id))

    check()


def test_a_strangers_bytes_get_nowhere_on_either_port(tmp_path, tiny_model, whole):
    ports = free_ports(2)
    greeting = b"\xff" + bytes(8) + b"\x7f\x03\x01" + b"NULL".ljust(52, b"\0")
    ready = b"\x04\x1c\x05READY\x0bSocket-Type\0\0\0\x06DEALER"
    openings = st.sampled_from([greeting + ready, greeting.replace(b"NULL\0", b"CURVE"), b"\x01\0", b""])
    bodies = st.sampled_from([b"\x04PING\0\0", b"\x09SUBSCRIBE", msgpack.encode(InlineSegment(0, Segment(b"", 0, 1)))])
    frame = st.builds(
        lambda flags, body: bytes([flags, len(body)]) + body, st.integers(0, 7), bodies | st.binary(max_size=70)
    )
    streams = st.builds(lambda opening, frames: opening + b"".join(frames), openings, st.lists(frame, max_size=4))

    @fuzzing
    @given(st.sampled_from(ports), streams | streams.flatmap(damaged))
    def check(port, stream):
        with socket.create_connection(("127.0.0.1", port), timeout=0.02) as stranger, suppress(OSError):
            stranger.sendall(stream)
            while stranger.recv(4096):
                pass

    with Cluster(tmp_path, tiny_model, cluster_secret="a secret of the test") as cluster:
        cluster.add_router()
        decode = cluster.add_worker("decode", control_port=ports[0], kv_port=ports[1])
        check()
        assert cluster.wait_until_healthy().answer([5, 6]) == whole.answer([5, 6])
        figures = cluster.figures(decode)
        assert figures["frames_rejected"]["unauthenticated"] and "no_ticket" not in figures["frames_rejected"]
