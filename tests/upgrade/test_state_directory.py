"""Today's code opens a state directory that commit 6f21f35 wrote, and loses nothing in it.

The files in release_6f21f35 never change. To make them, that commit ran a router (with the API key `secret name=ann`,
and `--store-ttl` and `--media-ttl` of 1e9), a prefill worker and a decode worker on the checkpoint `initial` of
checkpoints.py, and a video worker. It then:

1. stored a response;
2. updated the weights to the checkpoint `updated` as version `step-100`, and loaded the adapter as `tuned`;
3. stored a second response that follows the first;
4. finished one video job;
5. began another video job and a background response on the adapter, and had its router killed during both.

`state` is what that left in the state directory, apart from an empty lock file. It is kept as text: databases are SQL
dumps, the video is in base64, and the checkpoints' folder is /checkpoints. `replies.json` has what the client was told.
"""

import base64
import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from tests.responses.checks import final_response, read_events
from tests.support.cluster import MODEL, Cluster
from tests.support.processes import wait_for
from tests.upgrade.checkpoints import save_checkpoints
from tests.upgrade.frozen import restore_state

pytestmark = pytest.mark.media

RELEASE = Path(__file__).with_name("release_6f21f35")
REPLIES = json.loads((RELEASE / "replies.json").read_text())
VERSION = "step-100"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Today's processes, started as the release's were: on the checkpoint from before the update, with no adapter."""
    from baton.benchmarks.figures.pipelines import save_video_pipeline  # other suites need not import diffusers

    folder = tmp_path_factory.mktemp("upgrade")
    checkpoints = save_checkpoints(folder / "checkpoints")
    (folder / "keys").write_text("secret name=ann\n")
    with Cluster(folder, checkpoints / "initial") as cluster:
        restore_state(RELEASE / "state", cluster.state_dir, checkpoints)
        cluster.add_router(api_key_file=folder / "keys")
        cluster.http.headers["authorization"] = "Bearer secret"
        video_model = save_video_pipeline(folder / "video")
        video_worker = cluster.add_worker("video", video_model, wait=False, served_model_name="video")
        cluster.with_workers("prefill", "decode").wait_for_worker(video_worker)
        yield cluster


def get(cluster, path):
    reply = cluster.http.get(path)
    assert reply.is_success, reply.text
    return reply


def respond(cluster, letters, **fields):
    """Asks for a greedy response of so many letters, as the release's client did."""
    body = {"model": MODEL, "temperature": 0, "structured_outputs": {"regex": f"[a-z]{{{letters}}}"}} | fields
    reply = cluster.http.post("/v1/responses", json=body)
    assert reply.is_success, reply.text
    return reply.json()


def stored_events(id_):
    with closing(sqlite3.connect(":memory:")) as db:
        db.executescript((RELEASE / "state/responses.sqlite.sql").read_text())
        entries = db.execute("SELECT entry FROM log WHERE id = ? ORDER BY number", (id_,))
        return [event for (entry,) in entries for event in json.loads(entry)["events"]]


def test_the_chain_is_read_and_continued(cluster):
    messages = []
    for question, response in zip(["hello", "and then?"], REPLIES["chain"], strict=True):
        assert get(cluster, f"/v1/responses/{response['id']}").json() == response
        (item,) = get(cluster, f"/v1/responses/{response['id']}/input_items").json()["data"]
        assert item["content"][0]["text"] == question
        messages += [{"role": "user", "content": question}, {"role": "assistant", "content": response["output_text"]}]
    continued = respond(cluster, 8, input="go on", previous_response_id=REPLIES["chain"][-1]["id"])
    whole = respond(cluster, 8, input=[*messages, {"role": "user", "content": "go on"}])
    assert continued["output_text"] == whole["output_text"]
    assert continued["usage"]["input_tokens"] == whole["usage"]["input_tokens"]


def test_the_background_response_goes_on_from_its_stored_tokens(cluster):
    stored = stored_events(REPLIES["background_id"])
    stored_text = "".join(event.get("delta", "") for event in stored)
    with cluster.http.stream("GET", f"/v1/responses/{REPLIES['background_id']}?stream=true") as reply:
        events = list(read_events(reply))
    assert events[: len(stored)] == stored
    final = final_response(events)
    assert (final["status"], final["weight_version"]) == ("completed", VERSION)
    assert 0 < len(stored_text) < len(final["output_text"])
    assert final["output_text"].startswith(stored_text)
    assert final["output_text"] == respond(cluster, 40, model="tuned", input="tell me a story")["output_text"]


def test_the_finished_video_is_listed_and_served(cluster):
    finished = REPLIES["finished_video"]
    listed = get(cluster, "/v1/videos?order=asc").json()["data"]
    assert [job["id"] for job in listed] == [finished["id"], REPLIES["unfinished_video_id"]]
    assert listed[0] == finished
    (file,) = (RELEASE / "state/media").iterdir()
    assert get(cluster, f"/v1/videos/{finished['id']}/content").content == base64.b64decode(file.read_text())


def test_the_unfinished_video_job_makes_the_video_that_was_asked_for(cluster):
    from tests.media.files import distance, frames_of

    path = f"/v1/videos/{REPLIES['unfinished_video_id']}"
    wait_for(lambda: get(cluster, path).json()["status"] in ("completed", "failed"), "the video job to end")
    frames = frames_of(get(cluster, f"{path}/content").content)
    assert [frame.size for frame in frames] == [(48, 32)] * 6
    fields = {"prompt": "a fox runs", "seed": 7, "size": "48x32", "seconds": 2, "fps": 3, "num_inference_steps": 4}
    again = cluster.http.post("/v1/videos/generations", json=fields | {"model": "video"})
    assert distance(frames, frames_of(again.content)) == 0


@pytest.mark.parametrize("model", [MODEL, "tuned"], ids=["updated weights", "adapter"])
def test_the_model_is_listed_and_answers_as_it_did(cluster, model):
    assert model in [entry["id"] for entry in get(cluster, "/v1/models").json()["data"]]
    reply = cluster.complete([0, 40, 50, 60], model=model, temperature=0, max_tokens=4)
    assert reply["metadata"]["weight_version"] == VERSION
    (choice,), released = reply["choices"], REPLIES["completions"][model]
    assert choice["token_ids"] == released["token_ids"]
    # The release ran the reference kernels, which round differently.
    assert choice["logprobs"]["token_logprobs"] == pytest.approx(released["logprobs"], abs=0.02)
