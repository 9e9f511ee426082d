"""`baton serve` with media pools, and an install without them."""

import signal
import subprocess
import sys

import httpx
import openai

from tests.media.files import opened, random_image
from tests.media.requests import accepted, chat_body
from tests.support.serving import BATON, serving


def test_a_pool_alone(tmp_path, image_model):
    with serving(tmp_path, None, "--image-model", image_model) as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
        assert [each.id for each in client.models.list()] == [str(image_model)]
        assert opened(client.images.generate(prompt="a fox", extra_body={"steps": 2}).data[0].b64_json).size == (64, 64)
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(60) == 0
        assert "Traceback" not in server.log.read_text()


def test_pools_beside_a_language_model(tmp_path, vision_model, image_model):
    with serving(tmp_path, vision_model, "--encode", "1", "--image-model", image_model) as server:
        http = httpx.Client(base_url=server.url, timeout=60)
        assert accepted(http.post("/v1/chat/completions", json=chat_body(random_image(0), "what")))["usage"]
        drawing = chat_body("a fox", modalities=["image"], steps=2)
        assert accepted(http.post("/v1/chat/completions", json=drawing))["model"] == str(image_model)
        workers = {each["role"]: each for each in http.get("/cluster").json()["workers"]}
        assert workers.keys() == {"encode", "prefill", "decode", "image"}
        assert workers["encode"]["images_encoded"] == 1


def test_serve_needs_some_model():
    ran = subprocess.run([BATON, "serve", "--port", "0"], capture_output=True, text=True)
    assert ran.returncode != 0
    assert "give MODEL" in ran.stderr


def test_a_text_only_install_loads_no_media_library_and_says_what_a_role_needs(image_model):
    hidden = "import sys; sys.modules |= dict.fromkeys(['PIL', 'av', 'diffusers', 'piper', 'onnxruntime', 'fsspec'])"
    router = "import baton.cli.commands.router, baton.cli.commands.serve, baton.router.service"
    subprocess.run([sys.executable, "-c", f"{hidden}; {router}"], check=True)
    for role, extra in [("image", "media"), ("speak", "speech")]:
        script = f"{hidden}; del sys.modules['fsspec']; from baton.cli.main import main; main()"
        ran = subprocess.run(
            [sys.executable, "-c", script, "worker", role, image_model], capture_output=True, text=True
        )
        assert ran.returncode == 1
        assert f"`{extra}` extra" in ran.stderr
