"""A tiny Stable Diffusion with random weights, against the same pipeline called directly."""

import signal
from concurrent.futures import ThreadPoolExecutor

import diffusers
import httpx
import pytest
from PIL import Image

from tests.media.files import data_url, distance, opened, png_that_claims, random_image, saved
from tests.media.models import load_pipeline, save_flux, save_image_adapter, seeded
from tests.media.requests import accepted, chat_body, post_chat, refusal, while_there
from tests.router.test_discovery import example_of
from tests.support.cluster import Cluster, events
from tests.support.processes import wait_for

PROMPT = "a red fox"
FIELDS = {"prompt": PROMPT, "seed": 7, "steps": 4}


@pytest.fixture(scope="module")
def adapter(tmp_path_factory, image_model):
    return save_image_adapter(tmp_path_factory.mktemp("adapter"), image_model)


@pytest.fixture(scope="module")
def cluster(bare, image_model, adapter):
    bare.model = image_model
    return bare.with_workers("image", diffusion_lora_modules=f"ink={adapter}", max_output_pixels=128 * 128)


@pytest.fixture(scope="module")
def direct(image_model):
    def draw(kind=diffusers.DiffusionPipeline, seed=7, pipeline=None, **options):
        pipeline = pipeline or load_pipeline(image_model, kind)
        return pipeline(PROMPT, num_inference_steps=4, generator=seeded(seed), **options).images[0]

    return draw


def post(cluster, path="generations", **fields):
    return cluster.http.post(f"/v1/images/{path}", json=FIELDS | fields)


def drawn(cluster, path="generations", **fields):
    return opened(accepted(post(cluster, path, **fields))["data"][0]["b64_json"])


@pytest.mark.parametrize("path", ["/v1/images/generations", "/v1/images/edits"])
def test_the_example_in_the_docs_is_answered(cluster, path):
    assert accepted(cluster.http.post(path, json=example_of(cluster, path)))["data"]


def test_seeded_images_equal_diffusers_own(cluster, direct):
    own = {"guidance_scale": 3.0, "negative_prompt": "blue"}
    more = own | {"seed": 7, "num_inference_steps": 4}
    reply = cluster.client.images.generate(model="tiny", prompt=PROMPT, n=2, size="96x48", extra_body=more)
    assert [(each.width, each.height, each.seed) for each in reply.data] == [(96, 48, 7), (96, 48, 8)]
    expected = [direct(seed=seed, width=96, height=48, **own) for seed in (7, 8)]
    assert [distance(opened(got.b64_json), each) for got, each in zip(reply.data, expected, strict=True)] == [0, 0]
    assert distance(*expected) > 1
    assert distance(drawn(cluster, width=96, height=48, guidance=3, negative_prompt="blue"), expected[0]) == 0


def test_without_a_seed_the_reply_says_which_was_drawn(cluster):
    first, second = (accepted(post(cluster, seed=None))["data"][0] for _ in range(2))
    assert first["seed"] != second["seed"]
    assert distance(drawn(cluster, seed=first["seed"]), opened(first["b64_json"])) == 0


@pytest.mark.parametrize("form", ["jpeg", "webp"])
def test_other_formats(cluster, form):
    sizes = [len(post(cluster, output_format=form, output_compression=level).content) for level in (10, 100)]
    assert sizes[0] < sizes[1]
    assert drawn(cluster, output_format=form).format == form.upper()


def test_a_registered_adapter_changes_only_its_own_request(cluster, direct, image_model, adapter):
    pipeline = load_pipeline(image_model)
    pipeline.load_lora_weights(str(adapter), adapter_name="ink")
    pipeline.set_adapters(["ink"], [0.5])
    inked = drawn(cluster, lora={"name": "ink", "scale": 0.5})
    assert distance(inked, direct(pipeline=pipeline)) == 0
    assert distance(drawn(cluster), direct()) == 0 < distance(inked, direct())
    assert "never a file" in refusal(post(cluster, lora=str(adapter)))
    assert refusal(post(cluster, lora={"name": "ink", "path": str(adapter)})).startswith("lora")


def test_edits_as_a_form_and_as_json(cluster, direct):
    image = random_image(1, (80, 64))
    expected = direct(diffusers.AutoPipelineForImage2Image, image=image, strength=0.5)
    more = {"seed": 7, "steps": 4, "strength": 0.5}
    for sent in (saved(image), [("a.png", saved(image))]):
        reply = cluster.client.images.edit(image=sent, prompt=PROMPT, extra_body=more)
        assert distance(opened(reply.data[0].b64_json), expected) == 0
    url = data_url(saved(image))
    for fields in ({"image": url}, {"images": [{"image_url": url}]}):
        assert distance(drawn(cluster, "edits", strength=0.5, **fields), expected) == 0
    assert drawn(cluster, "edits", image=url, size="32x32").size == (32, 32)
    assert drawn(cluster, "edits", image=data_url(saved(random_image(1, (301, 150))))).size == (176, 88)


def test_a_mask_is_transparent_or_white_where_the_image_may_change(cluster, direct):
    image, white, holed = random_image(1), Image.new("L", (64, 64)), Image.new("RGBA", (64, 64), "white")
    white.paste(255, (0, 0, 32, 64))
    holed.paste((0, 0, 0, 0), (0, 0, 32, 64))
    expected = direct(diffusers.AutoPipelineForInpainting, image=image, mask_image=white)
    for mask in (white, holed):
        more = {"seed": 7, "steps": 4}
        reply = cluster.client.images.edit(image=saved(image), mask=saved(mask), prompt=PROMPT, extra_body=more)
        assert distance(opened(reply.data[0].b64_json), expected) == 0


def test_images_through_chat(cluster, direct):
    options = {"size": "48x64", "seed": 7, "num_inference_steps": 4, "num_outputs_per_prompt": 2}
    for fields in ({"extra_body": options}, {"modalities": ["image"], "model": "tiny", **options}):
        content = accepted(post_chat(cluster, PROMPT, **fields))["choices"][0]["message"]["content"]
        assert len(content) == 2
        assert distance(opened(content[1]["image_url"]["url"]), direct(seed=8, width=48, height=64)) == 0
    (chunk,) = events(post_chat(cluster, random_image(1), PROMPT, stream=True, seed=7, steps=4))
    edited = opened(chunk["choices"][0]["delta"]["content"][0]["image_url"]["url"])
    assert distance(edited, direct(diffusers.AutoPipelineForImage2Image, image=random_image(1))) == 0
    turns = [*chat_body(random_image(1), PROMPT)["messages"], {"role": "user", "content": "now in blue"}]
    assert refusal(post_chat(cluster, messages=turns)).startswith(
        "messages[0].content[0]: An image model is given only"
    )


def test_flux_heeds_the_size_and_the_guidance_or_refuses(tmp_path):
    folder, size = save_flux(tmp_path / "flux", diffusers.FluxKontextPipeline), {"width": 64, "height": 32}
    options = size | {"max_area": 64 * 32, "num_inference_steps": 4, "true_cfg_scale": 3, "negative_prompt": " "}
    expected = load_pipeline(folder)(prompt=PROMPT, generator=seeded(7), **options).images[0]
    with Cluster(tmp_path, folder) as cluster:
        cluster.with_workers("image")
        assert (
            distance(drawn(cluster, true_cfg_scale=3, **size), expected)
            == 0
            < distance(drawn(cluster, **size), expected)
        )
        assert refusal(post(cluster, negative_prompt="blue")).startswith("negative_prompt: ")
        assert "multiples of 16" in refusal(post(cluster, size="72x32"))


def test_a_url_is_served_by_any_router_until_it_expires(cluster, direct):
    brief = cluster.add_router(media_ttl=4, api_key="secret")
    options = {"json": FIELDS | {"response_format": "url"}, "headers": {"authorization": "Bearer secret"}}
    wait_for(lambda: httpx.get(f"{brief.url}/health").is_success, "the router")
    url = accepted(httpx.post(f"{brief.url}/v1/images/generations", **options))["data"][0]["url"]
    (file,) = cluster.state_dir.rglob("*.png")
    replies = [httpx.get(url), cluster.http.get(url.removeprefix(brief.url))]
    assert {reply.headers["content-type"] for reply in replies} == {"image/png"}
    assert [distance(opened(reply.content), direct()) for reply in replies] == [0, 0]
    (other := file.with_name("notes.png")).write_text("the operator's")
    wait_for(lambda: not file.exists(), "the file to be removed")
    assert other.exists()
    assert [httpx.get(each).status_code for each in (url, url.replace(file.name, other.name))] == [404, 404]


SMALL = data_url(saved(random_image(0)))


@pytest.mark.parametrize(
    ("path", "fields", "start"),
    [
        ("generations", {"prompt": ""}, "prompt"),
        ("generations", {"size": "large"}, "size"),
        ("generations", {"size": "60x64"}, "size: This model makes only sizes that are multiples of 8"),
        ("generations", {"size": "256x256"}, "size: 256x256 is over the limit"),
        ("generations", {"size": "64x64", "width": 32}, "size"),
        ("generations", {"width": 64}, "width"),
        ("generations", {"n": 11}, "n"),
        ("generations", {"true_cfg_scale": 2}, "true_cfg_scale: A StableDiffusionPipeline takes no"),
        ("generations", {"output_path": "fox.png"}, "output_path"),
        ("generations", {"response_format": "path"}, "response_format"),
        ("generations", {"background": "transparent"}, "background"),
        ("generations", {"image": SMALL}, "image"),
        ("edits", {}, "image"),
        ("edits", {"image": SMALL, "images": [SMALL]}, "images"),
        ("edits", {"image": __file__}, "image: Send the file itself"),
        ("edits", {"image": data_url(b"hello")}, "image: The image is not"),
        ("edits", {"image": data_url(png_that_claims(9000, 9000))}, "image: 9000x9000 is over"),
        ("edits", {"image": [SMALL, SMALL]}, "image: A StableDiffusionPipeline edits one"),
        (
            "edits",
            {"image": SMALL, "mask": data_url(saved(random_image(0, (8, 8))))},
            "mask: The mask must have the size",
        ),
        ("edits", {"image": SMALL, "strength": 0.01}, "strength"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_refusals_name_their_field(cluster, path, fields, start):
    assert refusal(post(cluster, path, **fields)).startswith(start)


def test_routes_with_no_pool_say_so(cluster):
    assert "speak" in refusal(cluster.http.post("/v1/audio/speech", json={"input": "Hi."}), 404)
    assert "tiny" in refusal(post(cluster, model="dall-e-2"), 404)


def test_a_client_that_leaves_frees_the_worker(cluster):
    with while_there(cluster.folder / "hold"):
        with cluster.open_route("/v1/images/generations", FIELDS):
            wait_for(lambda: cluster.figures(cluster.workers[0])["running"], "the task")
        cluster.wait_until_idle()
    assert post(cluster).is_success


def test_a_pool_queues_recovers_and_drains(tmp_path, image_model, direct):
    with Cluster(tmp_path, image_model) as cluster, ThreadPoolExecutor(3) as pool:
        cluster.add_router(max_queue_size=1)
        doomed, leaving, _ = cluster.with_workers("image", "image", "image").workers
        with while_there(tmp_path / "hold"):
            images = [pool.submit(drawn, cluster, seed=seed) for seed in range(3)]
            wait_for(lambda: [each["running"] for each in cluster.listing()] == [1, 1, 1], "three tasks")
            doomed.kill()
            leaving.signal(signal.SIGTERM)
            wait_for(lambda: cluster.figures(leaving)["state"] == "draining", "the drain")
            wait_for(lambda: cluster.metric("baton_recoveries_total") == 1, "the recovery")
            assert "queue is full" in refusal(post(cluster), 429)
        assert [distance(image.result(), direct(seed=seed)) for seed, image in enumerate(images)] == [0, 0, 0]
        assert leaving.wait() == 0
        assert cluster.metric("baton_recoveries_total") == 1


def test_a_task_that_hangs_goes_to_another_worker(tmp_path, image_model, direct):
    with Cluster(tmp_path, image_model) as cluster, ThreadPoolExecutor(1) as pool:
        (stuck,) = cluster.with_workers("image", task_stall_timeout=1).workers
        with while_there(tmp_path / f"jam-{stuck.pid}"):
            image = pool.submit(drawn, cluster)
            wait_for(lambda: cluster.figures(stuck)["state"] == "stalled", "the stall")
            cluster.add_worker("image")
            assert distance(image.result(), direct()) == 0
        wait_for(lambda: cluster.figures(stuck)["state"] == "ready", "the worker to come round")


def test_a_router_that_runs_out_of_time_says_so(cluster):
    leaving = cluster.add_router(drain_timeout=0.5)
    wait_for(lambda: httpx.get(f"{leaving.url}/health").is_success, "the router")
    with while_there(cluster.folder / "hold"), ThreadPoolExecutor(1) as pool:
        reply = pool.submit(httpx.post, f"{leaving.url}/v1/images/generations", json=FIELDS)
        wait_for(lambda: cluster.figures(cluster.workers[0])["running"], "the task")
        leaving.signal(signal.SIGTERM)
        assert "shutting down" in refusal(reply.result(), 503)


def test_a_wrong_model_is_refused_at_the_start(tmp_path, tiny_model, image_model, video_model):
    cases = [
        ("image", video_model, {}, "is it for the video role"),
        ("video", image_model, {}, "is it for the image role"),
        ("image", tiny_model, {}, "model_index.json"),
        ("image", image_model, {"diffusion_lora_modules": f"ink={tmp_path}"}, "cannot load the adapter"),
        ("transcribe", tiny_model, {}, "not a Whisper model"),
        ("speak", "nobody", {}, "no Piper voice"),
    ]
    with Cluster(tmp_path, None) as cluster:
        workers = [cluster.add_worker(role, model, wait=False, **options) for role, model, options, _ in cases]
        for worker, (*_, words) in zip(workers, cases, strict=True):
            assert worker.wait() == 1
            assert words in worker.log
