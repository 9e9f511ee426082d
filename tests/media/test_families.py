"""Images, videos and audio for the native multimodal families, through three pools, against `transformers`."""

import io
import json
import wave
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import numpy as np
import pytest
from transformers.video_utils import VideoMetadata

from baton.media_worker.settings import MediaSettings
from baton.media_worker.video_io import sample_frames
from tests.media.families import MODELS, MultiModalOracle, Video, save_multimodal
from tests.media.files import audio_part, clip, frames_of, opened, random_image, saved, video_part
from tests.media.requests import accepted, post_chat, refusal
from tests.media.test_vision import tokens_across_a_kill
from tests.support.cluster import Cluster

OPTIONS = {"max_num_batched_tokens": 83, "video_sample_frames": 5, "kv_cache_tokens": 8192}
"""A step has room for one image and not for two, so prefill chunks end in awkward places."""


def check(cluster, expected, *parts):
    reply = accepted(post_chat(cluster, *parts, logprobs=True))
    (choice,) = reply["choices"]
    assert (reply["usage"]["prompt_tokens"], choice["token_ids"]) == expected[:2]
    assert [each["logprob"] for each in choice["logprobs"]["content"]] == pytest.approx(expected[2], abs=5e-4)
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def wav_part(samples):
    with wave.open(written := io.BytesIO(), "wb") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
        file.writeframes((samples * 2**15).astype(np.int16).tobytes())
    return audio_part(written.getvalue())


def noise(seconds, seed):
    return np.random.default_rng(seed).integers(-9000, 9000, int(16000 * seconds)).astype(np.float32) / 2**15


def check_audio(cluster, oracle):
    """The cluster has no transcribe worker, so only the model's own encoder can give these answers."""
    short, other, long, image = noise(1.3, 0), noise(1.3, 1), noise(31, 2), random_image(5)
    check(cluster, oracle.answer("hear", short, "and see", image), "hear", wav_part(short), "and see", image)
    assert not check(cluster, oracle.answer("hear", other), "hear", wav_part(other))
    check(cluster, oracle.answer(*np.split(long, 2), "what"), wav_part(long), "what")
    assert "audio" in refusal(post_chat(cluster, wav_part(noise(0.001, 0))))
    silent = clip([image, image])
    assert "has no sound" in refusal(post_chat(cluster, audio_part(silent)))
    accepted(post_chat(cluster, video_part(silent), use_audio_in_video=True))


def video_of(num_frames, fps):
    """The part to send, and the frames that are sampled from it."""
    file = clip([random_image(seed, (48, 32)) for seed in range(num_frames)], fps)
    sampled = np.unique(np.linspace(0, num_frames - 1, OPTIONS["video_sample_frames"]).round().astype(int)).tolist()
    metadata = VideoMetadata(num_frames, float(fps), frames_indices=sampled)
    return video_part(file), Video([frames_of(file)[index] for index in sampled], metadata)


def check_videos(cluster, oracle, family):
    (part, video), (other_part, other), image = video_of(11, 4), video_of(2, 25), random_image(6)
    if family == "gemma3":  # It has no video format.
        check(cluster, oracle.answer(*video.frames, "what"), part, "what")
        return
    expected = oracle.answer("see ", video, "and", image, other, "what")
    check(cluster, expected, "see ", part, "and", image, other_part, "what")
    # The same frames at other times must not come from the prefix cache.
    slow_part, slow = video_of(11, Fraction(1, 30))
    check(cluster, oracle.answer("see ", slow, "and"), "see ", slow_part, "and")
    if family == "qwen2_5_vl":  # Its positions count the seconds, and must stay within the context.
        assert "maximum context length" in refusal(post_chat(cluster, slow_part, max_tokens=3500))


@pytest.mark.parametrize("family", MODELS)
def test_a_family_answers_as_transformers_does(tmp_path, family):
    oracle = MultiModalOracle(folder := save_multimodal(tmp_path / "model", family))
    wide, tall, text = random_image(1, (72, 40)), random_image(2, (24, 56)), "the quick brown fox " * 9
    prompts = [(wide, "the fox"), (text, tall, "and", wide, tall, text), (tall, tall), ("just text",)]
    expected = [oracle.answer(*parts) for parts in prompts]
    options = OPTIONS | {"max_num_batched_tokens": 151} if family == "gemma4" else OPTIONS
    with Cluster(tmp_path, folder) as cluster:
        cluster.with_workers("encode", "decode", "decode", **options)
        cluster.add_worker("prefill", tensor_parallel_size=2 if family in ("qwen3_vl_moe", "gemma3") else 1, **options)
        with ThreadPoolExecutor(len(prompts)) as pool:
            list(pool.map(lambda answer, parts: check(cluster, answer, *parts), expected, prompts))
        assert check(cluster, expected[1], *prompts[1]) > expected[1][0] - 20
        assert cluster.figures(cluster.workers[0])["images_encoded"] == 2
        check_videos(cluster, oracle, family)
        if family == "gemma4":
            check_audio(cluster, oracle)
        if family == "gemma3":
            assert "no logprobs" in refusal(post_chat(cluster, wide, prompt_logprobs=1))
        parts = tall, "go on", wide
        assert tokens_across_a_kill(cluster, *parts, max_tokens=20) == oracle.answer(*parts, tokens=20)[1]


def test_an_image_of_gemma_s_real_length_fits_the_default_step(tmp_path):
    oracle, image = MultiModalOracle(folder := save_multimodal(tmp_path / "model", "gemma4")), random_image(0)
    processor = json.loads((folder / "processor_config.json").read_text())
    processor["image_processor"]["max_soft_tokens"] = oracle.processor.image_processor.max_soft_tokens = 280
    (folder / "processor_config.json").write_text(json.dumps(processor))
    with Cluster(tmp_path, folder) as cluster:
        cluster.with_workers("decode", max_num_batched_tokens=None)
        check(cluster, expected := oracle.answer(image, "what"), image, "what")
    assert expected[0] > 256


def test_a_large_image_is_shrunk_to_the_limit_of_tokens(tmp_path):
    oracle = MultiModalOracle(folder := save_multimodal(tmp_path / "model", "qwen3_5"))
    (shrunk := (image := random_image(0, (800, 200))).copy()).thumbnail((64, 16))
    with Cluster(tmp_path, folder) as cluster:
        cluster.with_workers("decode", max_image_tokens=16)
        check(cluster, expected := oracle.answer(shrunk, "what"), image, "what")
        # The PNG of this one's shrunk copy is larger than its own file, so the file is what travels.
        (shrunk := opened(file := saved(random_image(1, (96, 24)), "WEBP", quality=5)).convert("RGB")).thumbnail(
            (64, 16)
        )
        check(cluster, oracle.answer(shrunk, "what"), file, "what")
    assert expected[0] < oracle.answer(image, "what")[0]


@pytest.mark.parametrize("container", ["mp4", "mpeg", "mpegts"])
def test_frames_have_their_times_also_where_timestamps_are_missing_or_start_over(container):
    file = clip([random_image(seed) for seed in range(25)], 25, container=container)
    copies = 2 if container == "mpegts" else 1
    video = sample_frames(file * copies, MediaSettings(video_sample_frames=3), lambda _: None)
    assert video.times == pytest.approx([0, copies / 2, copies], abs=0.09)
