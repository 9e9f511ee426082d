"""Tiny video pipelines with random weights, and the jobs that run them."""

import signal
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import httpx
import numpy as np
import openai
import pytest

from baton.benchmarks.figures.pipelines import save_video_pipeline
from baton.media_worker.video_io import write_video
from tests.media.files import data_url, distance, frames_of, random_image, saved, sound_in
from tests.media.models import load_pipeline, save_sounding_pipeline, seeded
from tests.media.requests import accepted, refusal, while_there
from tests.router.test_discovery import example_of
from tests.support.cluster import Cluster
from tests.support.processes import wait_for
from tests.support.servers import Redis

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # the client marks its video calls so
PROMPT = "a fox runs"
FIELDS = {"prompt": PROMPT, "size": "48x32", "seconds": 2, "fps": 3, "seed": 7, "num_inference_steps": 4}
DUMP = Path(__file__).with_name("videos_1.sql")
STORED_FILE = "2798350867-e45d0d6ca0abc821e63e3d4287ef472e.mp4"


def direct(folder, seed=7, **options):
    """As the worker packs them, since H.264 loses much of such noise. The model makes 4 n + 1 frames."""
    options |= {"width": 48, "height": 32, "num_frames": 9, "num_inference_steps": 4, "generator": seeded(seed)}
    frames = (load_pipeline(folder)(prompt=PROMPT, **options).frames[0][:6] * 255).round().astype(np.uint8)
    return frames_of(write_video(frames, 3, None))


@pytest.fixture(scope="module")
def expected(video_model):
    return direct(video_model)


@pytest.fixture(scope="module")
def pool(bare, video_model):
    """Each test brings routers of its own."""
    bare.model = video_model
    return bare.with_workers("video", max_output_frames=40)


@pytest.fixture(params=["sqlite", "redis"])
def two_routers(request, pool, tmp_path):
    """They share a store, and know the keys `ann` and `bob`."""
    (keys := tmp_path / "keys").write_text("ann\nbob\n")
    store = request.getfixturevalue("redis").url if request.param == "redis" else f"sqlite:{tmp_path}/store.sqlite"
    routers = [ready_router(pool, store=store, api_key_file=keys, media_store=tmp_path / "files") for _ in range(2)]
    yield routers
    for router in routers:
        router.kill()


def ready_router(cluster, **options):
    router = cluster.add_router(**options)
    wait_for(lambda: httpx.get(f"{router.url}/health").is_success, "the router")
    return router


def videos(router, key="ann"):
    return openai.OpenAI(base_url=f"{router.url}/v1", api_key=key, max_retries=0).videos


def create(client, **fields):
    return client.create(prompt=PROMPT, extra_body=FIELDS | fields)


def half_done(client, job):
    wait_for(lambda: client.retrieve(job.id).progress >= 50, "half of the job")
    return client.retrieve(job.id)


def frames(client, job, **query):
    assert client.poll(job.id, poll_interval_ms=20).status == "completed"
    return frames_of(client.download_content(job.id, extra_query=query).content)


def test_h264_keeps_the_colours_the_order_and_the_rate():
    images = [random_image(seed) for seed in range(5)]
    data = write_video(np.stack(images), 10, (np.zeros((2, 8000), np.float32), 16000))
    assert b"avc1" in data
    assert max(distance(got, image) for got, image in zip(frames_of(data), images, strict=True)) < 5
    assert sound_in(data) == ("aac", pytest.approx(0.5, abs=0.1))


def test_the_mp4_has_the_frames_that_were_asked_for(pool, expected, video_model):
    reply = pool.http.post("/v1/videos/generations", json=FIELDS)
    assert reply.headers["content-type"] == "video/mp4"
    assert [frame.size for frame in frames_of(reply.content)] == [(48, 32)] * 6
    assert distance(frames_of(reply.content), expected) == 0
    options = {"negative_prompt": "rain", "guidance_scale": 2.0}
    other = frames_of(pool.http.post("/v1/videos/generations", json=FIELDS | options).content)
    assert distance(other, direct(video_model, **options)) == 0 < distance(other, expected)


def test_the_example_in_the_docs_is_answered(pool):
    reply = pool.http.post("/v1/videos/generations", json=example_of(pool, "/v1/videos/generations"))
    assert frames_of(reply.raise_for_status().content)


def test_a_job_from_start_to_end_on_two_routers(pool, two_routers, expected, video_model, tmp_path):
    here, there = map(videos, two_routers)
    with while_there(pool.folder / "hold"):
        job, later = create(here), create(there, n=2)
        assert (job.status, job.seconds, job.size, job.fps, job.duration) == ("queued", "2", "48x32", 3, 2)
        assert half_done(there, job).status == "in_progress"
        assert here.retrieve(later.id).status == "queued"
        with pytest.raises(openai.ConflictError):
            there.download_content(job.id)
    assert distance(frames(there, job), expected) == 0
    assert distance(frames(here, later, index=1), direct(video_model, seed=8)) == 0
    assert [each.id for each in here.list(limit=1)] == [later.id, job.id]
    assert [(each.id, each.progress) for each in there.list(order="asc")] == [(job.id, 100), (later.id, 100)]

    stranger = videos(two_routers[0], "bob")
    assert stranger.list().data == []
    for call in (stranger.retrieve, stranger.download_content, stranger.delete):
        with pytest.raises(openai.NotFoundError):
            call(job.id)
    for file in (tmp_path / "files").iterdir():
        assert httpx.get(f"{two_routers[0].url}/v1/images/files/{file.name}").status_code == 404

    assert there.delete(later.id).deleted
    assert [each.id for each in here.list()] == [job.id]
    assert len(list((tmp_path / "files").iterdir())) == 1


def test_a_job_outlives_its_router_and_ends_when_deleted(pool, two_routers, expected):
    here, there = map(videos, two_routers)
    with while_there(pool.folder / "hold"):
        half_done(there, unwanted := create(here))
        there.delete(unwanted.id)
        pool.wait_until_idle()
        half_done(there, job := create(here))
        two_routers[0].kill()
    assert distance(frames(there, job), expected) == 0


def test_a_job_is_its_tenant_s_and_its_files_count_against_that_share(pool, tmp_path):
    (keys := tmp_path / "keys").write_text("old name=ann\nbob\n")
    options = {"media_store": tmp_path / "files", "media_store_max_mib": 1, "store_tenant_share": 0.001}
    router = ready_router(pool, store=f"sqlite:{tmp_path}/store.sqlite", api_key_file=keys, **options)
    frames(videos(router, "old"), job := create(videos(router, "old")))
    keys.write_text("rotated name=ann\nbob\n")
    ann, bob = videos(router, "rotated"), videos(router, "bob")
    assert [each.id for each in ann.list()] == [job.id]
    with pytest.raises(openai.RateLimitError, match="share of the server's --media-store"):
        create(ann)
    assert len(frames(bob, create(bob))) == 6
    ann.delete(job.id)
    assert len(frames(ann, create(ann))) == 6


def test_a_full_queue_takes_no_more_jobs(pool, tmp_path):
    client = videos(ready_router(pool, store=f"sqlite:{tmp_path}/store.sqlite", max_queue_size=1))
    with while_there(pool.folder / "hold"):
        half_done(client, first := create(client))
        second = create(client)
        with pytest.raises(openai.RateLimitError):
            create(client)
    assert [len(frames(client, job)) for job in (first, second)] == [6, 6]


def test_the_queue_has_its_limit_while_the_pool_has_no_worker(tmp_path, video_model):
    with Cluster(tmp_path, video_model) as cluster, ThreadPoolExecutor() as threads:
        client = videos(cluster.add_router(max_queue_size=1))
        cluster.with_workers("video").workers[0].kill()
        wait_for(lambda: not cluster.listing(), "the router to miss the worker")
        waiting = threads.submit(create, client)
        wait_for(lambda: cluster.http.get("/cluster").json()["queued"] == 1, "the first request to wait")
        with pytest.raises(openai.RateLimitError):
            create(client)
        cluster.add_worker("video")
        assert len(frames(client, waiting.result())) == 6


def test_tenants_take_turns_and_a_full_queue_sheds_from_the_one_with_the_most(pool, tmp_path):
    (keys := tmp_path / "keys").write_text("ann\nbob\n")
    router = ready_router(pool, api_key_file=keys, max_queue_size=3)
    ended = []

    def generate(key):
        headers = {"authorization": f"Bearer {key}"}
        reply = httpx.post(f"{router.url}/v1/videos/generations", json=FIELDS, headers=headers, timeout=120)
        ended.append((key, reply.status_code))

    def queued():
        return httpx.get(f"{router.url}/cluster", headers={"authorization": "Bearer admin"}).json()["queued"]

    with ThreadPoolExecutor(5) as threads, while_there(pool.folder / "hold"):
        for _ in range(4):
            threads.submit(generate, "ann")
        wait_for(lambda: queued() == 3, "one of Ann's videos to run, and three to wait")
        threads.submit(generate, "bob")
        wait_for(lambda: ended, "one request to be shed")
    assert ended == [("ann", 429), ("ann", 200), ("bob", 200), ("ann", 200), ("ann", 200)]


def test_a_job_whose_worker_dies_is_run_again(tmp_path, video_model, expected):
    with Cluster(tmp_path, video_model) as cluster:
        client = videos(cluster.add_router(recovery_timeout=0.5))
        cluster.with_workers("video")
        with while_there(tmp_path / "hold"):
            half_done(client, job := create(client))
            cluster.workers[0].kill()
        time.sleep(1)  # longer than a request would wait
        cluster.add_worker("video")
        assert distance(frames(client, job), expected) == 0


def test_a_router_that_is_told_to_stop_leaves_its_job_whole(pool, tmp_path, expected):
    options = {"store": f"sqlite:{tmp_path}/store.sqlite", "drain_timeout": 1}
    with while_there(pool.folder / "hold"):
        client = videos(leaving := ready_router(pool, **options))
        half_done(client, job := create(client))
        leaving.signal(signal.SIGTERM)
        leaving.wait()
    assert distance(frames(videos(ready_router(pool, **options)), job), expected) == 0


def test_a_router_that_has_the_time_finishes_its_job(pool, tmp_path, expected):
    store, before = f"sqlite:{tmp_path}/store.sqlite", pool.total("jobs")
    with while_there(pool.folder / "hold"):
        client = videos(leaving := ready_router(pool, store=store))
        half_done(client, job := create(client))
        leaving.signal(signal.SIGTERM)
        time.sleep(0.5)
    assert leaving.wait() == 0
    assert distance(frames(videos(ready_router(pool, store=store)), job), expected) == 0
    assert pool.total("jobs") == before + 1


def test_a_short_outage_of_the_media_store_loses_no_video(pool, tmp_path, expected):
    client = videos(ready_router(pool, store=f"sqlite:{tmp_path}/store.sqlite", media_store=tmp_path / "files"))
    (tmp_path / "files").rmdir()
    with while_there(tmp_path / "files"):
        half_done(client, job := create(client))
        pool.wait_until_idle()
        time.sleep(0.5)
    assert distance(frames(client, job), expected) == 0


def test_jobs_and_files_expire(pool, tmp_path):
    with Redis(tmp_path) as redis:
        stores = redis.url, f"sqlite:{tmp_path}/store.sqlite"
        routers = [ready_router(pool, store=store, media_store=tmp_path / "files", media_ttl=5) for store in stores]
        jobs = {client: create(client) for client in map(videos, routers)}
        assert [len(frames(client, job)) for client, job in jobs.items()] == [6, 6]
        wait_for(lambda: not any((tmp_path / "files").iterdir()), "the files to be removed")
        for client, job in jobs.items():
            assert job.expires_at == job.created_at + 5
            wait_for(lambda client=client: not client.list().data, "the job to expire")
            with pytest.raises(openai.NotFoundError):
                client.retrieve(job.id)
        for router in routers:
            router.kill()


def test_files_may_be_under_any_fsspec_url(pool, tmp_path, expected):
    client = videos(ready_router(pool, store=f"sqlite:{tmp_path}/store.sqlite", media_store="memory://videos"))
    assert distance(frames(client, create(client)), expected) == 0
    wrong = pool.start("router", port=0, media_store="nowhere://videos")
    assert wrong.wait() == 1
    assert "cannot use --media-store" in wrong.log


def test_format_1_is_read_and_taken_over(pool, tmp_path, expected):
    """The dump was made with format 1, and never changes."""
    with closing(sqlite3.connect(tmp_path / "old-videos.sqlite")) as db:
        db.executescript(DUMP.read_text())
    client = videos(ready_router(pool, store=f"sqlite:{tmp_path}/old.sqlite", media_store=tmp_path))
    finished, unfinished = client.list(order="asc")
    assert (finished.status, finished.prompt, finished.size) == ("completed", PROMPT, "48x32")
    (tmp_path / STORED_FILE).write_bytes(b"as it was stored")
    assert client.download_content(finished.id).content == b"as it was stored"
    assert distance(frames(client, unfinished), expected) == 0


@pytest.mark.parametrize(
    ("fields", "start"),
    [
        ({"seconds": 20}, "seconds: 60 frames are over the limit of 40"),
        ({"num_frames": 5}, "num_frames"),
        ({"size": "40x32"}, "size: This model makes only sizes that are multiples of 16"),
        ({"fps": 0}, "fps"),
        ({"image": data_url(saved(random_image(0)))}, "image: image is not supported"),
        ({"guidance_rescale": 0.5}, "guidance_rescale"),
        ({"input_reference": data_url(saved(random_image(0)))}, "input_reference: A WanPipeline takes no"),
        ({"input_reference": __file__}, "input_reference: Send the file itself"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_request_never_becomes_a_job(pool, fields, start):
    for path in ("/v1/videos", "/v1/videos/generations"):
        assert refusal(pool.http.post(path, json=FIELDS | fields)).startswith(start)
    assert accepted(pool.http.get("/v1/videos"))["data"] == []


def test_a_video_from_an_image_and_one_with_audio(tmp_path):
    folders = save_video_pipeline(tmp_path / "wan", from_image=True), save_sounding_pipeline(tmp_path / "ltx")
    with Cluster(tmp_path, None) as cluster:
        client, image = videos(cluster.add_router()), random_image(1, (48, 32))
        for worker in [cluster.add_worker("video", each, False, served_model_name=each.name) for each in folders]:
            cluster.wait_for_worker(worker)
        job = client.create(model="wan", prompt=PROMPT, input_reference=saved(image), extra_body=FIELDS)
        assert distance(frames(client, job), direct(folders[0], image=image)) == 0
        assert "needs an input_reference" in refusal(cluster.http.post("/v1/videos", json=FIELDS | {"model": "wan"}))
        fields = {"model": "ltx", "size": "64x64", "seconds": 1, "fps": 8, "num_inference_steps": 2}
        assert "multiples of 64" in refusal(cluster.http.post("/v1/videos", json=FIELDS | fields | {"size": "96x64"}))
        reply = cluster.http.post("/v1/videos/generations", json=FIELDS | fields)
        assert len(frames_of(reply.content)) == 8, reply.text
        assert sound_in(reply.content) == ("aac", pytest.approx(1, abs=0.1))
