"""A real Piper voice and a real Whisper, each as the judge of the other."""

import base64
import re

import numpy as np
import openai
import pytest

from tests.cluster.test_telemetry import timeline
from tests.media.files import audio_part, clip, random_image, sound_file, sound_in, video_part
from tests.media.requests import accepted, answer, chat_body, post_chat, refusal, while_there
from tests.router.test_discovery import example_of
from tests.support import processors
from tests.support.cluster import events
from tests.support.tiny_models import make_tokenizer

WHISPER, VOICE = "openai/whisper-tiny", "en_US-ljspeech-medium"
SENTENCE = "Please bring some water and bread to the kitchen before it is time to go home."


@pytest.fixture(scope="module")
def cluster(bare, vision_model):
    bare.model = vision_model
    bare.add_router()
    listener = bare.add_worker("transcribe", WHISPER, False, served_model_name=WHISPER, max_input_seconds=60)
    speaker = bare.add_worker("speak", VOICE, False, served_model_name=VOICE)
    bare.with_workers("prefill", "decode", logits_processors=processors.FLAG, video_sample_frames=2)
    bare.wait_for_worker(listener)
    bare.wait_for_worker(speaker)
    return bare


def words(text):
    return re.findall(r"[a-z]+", text.lower())


def speak(cluster, text=SENTENCE, form="pcm", **options):
    options = {"model": VOICE, "voice": "alloy", "input": text, "response_format": form} | options
    return cluster.client.audio.speech.create(**options).content


def transcribe(cluster, data, **options):
    return cluster.client.audio.transcriptions.create(model=WHISPER, file=("sound", data), **options)


def as_wav(pcm):
    return sound_file(np.frombuffer(pcm, np.int16))


@pytest.fixture(scope="module")
def samples(cluster):
    return np.frombuffer(speak(cluster), np.int16)


def saying(text):
    """The fields that make the tiny model say it."""
    tokens = make_tokenizer().encode(text, add_special_tokens=False)
    return {"logits_processors": ["say"], "custom_params": {"tokens": tokens}, "max_tokens": 300}


@pytest.mark.parametrize(
    ("form", "codec"), [("mp3", "mp3"), ("opus", "opus"), ("aac", "aac"), ("flac", "flac"), ("wav", "pcm_s16le")]
)
def test_a_spoken_sentence_comes_back_as_the_same_words(cluster, form, codec):
    data = speak(cluster, form=form)
    assert sound_in(data)[0] == codec
    assert words(transcribe(cluster, data).text) == words(SENTENCE)


@pytest.mark.parametrize(
    "kind",
    [
        ("wav", "pcm_u8", 8000),
        ("wav", "pcm_f32le", 96000, "5.1"),
        ("mp3", "libmp3lame", 44100, "stereo"),
        ("flac", "flac", 11025),
        ("ogg", "libopus", 48000, "stereo"),
        ("webm", "libopus", 48000),
        ("mp4", "aac", 22050),
    ],
    ids=str,
)
def test_ordinary_files_at_any_rate(cluster, samples, kind):
    assert words(transcribe(cluster, sound_file(samples, *kind)).text) == words(SENTENCE)


def test_mp3s_that_are_padded_or_joined(cluster, samples):
    one, other = sound_file(samples, "mp3", "libmp3lame"), sound_file(samples, "mp3", "libmp3lame", 44100, "stereo")
    assert words(transcribe(cluster, one + bytes(2000)).text) == words(SENTENCE)
    joined = transcribe(cluster, one + other, response_format="verbose_json")
    assert joined.duration == pytest.approx(2 * len(samples) / 24000, abs=0.3)


def test_the_forms_of_a_transcript(cluster, samples):
    data, seconds = sound_file(samples), len(samples) / 24000
    full = transcribe(cluster, data, response_format="verbose_json", timestamp_granularities=["segment"])
    assert (full.language, full.duration) == ("en", pytest.approx(seconds, abs=0.01))
    assert full.segments[0].start == 0
    assert seconds - 1 < full.segments[-1].end <= seconds + 0.01
    assert transcribe(cluster, data, response_format="text", language="en-GB") == f"{full.text}\n"
    assert re.match(r"1\n00:00:00,000 --> 00:00:0\d,\d{3}\nPlease", transcribe(cluster, data, response_format="srt"))
    assert transcribe(cluster, data, response_format="vtt").startswith("WEBVTT\n\n1\n00:00:00.000 --> ")
    assert [each.type for each in transcribe(cluster, data, stream=True)][-1] == "transcript.text.done"
    assert words(transcribe(cluster, data, prompt="A talk <|endoftext|> about the kitchen.").text) == words(SENTENCE)


def test_audio_longer_than_whispers_window_is_heard_to_its_end(cluster, samples):
    last = np.frombuffer(speak(cluster, "Thank you for listening to the whole story."), np.int16)
    start = np.tile(np.concatenate([samples, np.zeros(24000, np.int16)]), 7)
    assert len(start) > 31 * 24000
    heard = words(transcribe(cluster, sound_file(np.concatenate([start, last]))).text)
    assert (heard[:2], heard[-3:]) == (["please", "bring"], ["the", "whole", "story"])


def test_silence_has_no_words(cluster):
    assert transcribe(cluster, as_wav(bytes(48000))).text == ""
    assert sound_in(speak(cluster, "...", "wav"))[1] < 1


def test_speed(cluster, samples):
    assert len(speak(cluster, speed=2)) / 2 < 0.75 * len(samples) < 0.6 * len(speak(cluster, speed=0.5)) / 2


def test_bad_audio_and_bad_fields(cluster, samples):
    def sent(data, **fields):
        return refusal(cluster.http.post("/v1/audio/transcriptions", files={"file": data}, data=fields))

    assert sent(b"hello" * 100).startswith("file: The file is damaged")
    flac = sound_file(samples, "flac", "flac")
    assert "damaged" in sent(
        flac[:20_000] + bytes(byte ^ (place % 500 == 0) * 255 for place, byte in enumerate(flac[20_000:]))
    )
    assert sent(b"").startswith("file: ")
    assert "has no sound" in sent(clip([random_image(0)]))
    assert "limit of 60 s" in sent(sound_file(np.zeros(61 * 24000, np.int16), "flac", "flac"))
    assert "25 MiB" in sent(bytes(26 << 20))
    assert sent(sound_file(samples), language="klingon").startswith("language: ")
    assert sent(sound_file(samples), **{"timestamp_granularities[]": "word"}).startswith("timestamp_granularities: ")
    assert "cannot name a path" in refusal(cluster.http.post("/v1/audio/transcriptions", json={"file": __file__}))
    broken = {"content": b"--x\r\nnonsense", "headers": {"content-type": "multipart/form-data; boundary=x"}}
    refusal(cluster.http.post("/v1/audio/transcriptions", **broken))
    for field, value in [("voice", "../other"), ("input", ""), ("speed", 9), ("instructions", "whisper it")]:
        assert refusal(cluster.http.post("/v1/audio/speech", json={"input": "Hi.", field: value})).startswith(field)
    with pytest.raises(openai.NotFoundError, match=VOICE):
        speak(cluster, model="tts-9")


def test_audio_reaches_the_model_as_its_transcript(cluster, samples):
    data = sound_file(samples)
    expected = answer(cluster, "listen", transcribe(cluster, data).text)
    assert answer(cluster, "listen", audio_part(data)) == expected
    as_uri = {
        "type": "input_audio",
        "input_audio": {"data": f"data:audio/wav;base64,{base64.b64encode(data).decode()}"},
    }
    assert answer(cluster, "listen", as_uri) == expected


def test_a_videos_audio_is_heard_only_when_asked_for(cluster, samples):
    frames = [random_image(seed) for seed in range(4)]
    data, mute = clip(frames, 1, samples), video_part(clip(frames, 1))
    expected = answer(cluster, mute, transcribe(cluster, data).text)
    assert answer(cluster, video_part(data), use_audio_in_video=True) == expected
    assert answer(cluster, video_part(data), mm_processor_kwargs={"use_audio_in_video": True}) == expected
    assert answer(cluster, video_part(data)) == answer(cluster, mute, use_audio_in_video=True) != expected


def test_a_chat_is_spoken(cluster):
    text = f"Good morning. {SENTENCE}"
    reply = cluster.client.chat.completions.create(
        model="tiny",
        messages=[{"role": "user", "content": "hello"}],
        modalities=["text", "audio"],
        audio={"voice": "alloy", "format": "mp3"},
        extra_body=saying(text),
    )
    message = reply.choices[0].message
    assert message.content == message.audio.transcript == text
    assert words(transcribe(cluster, base64.b64decode(message.audio.data)).text) == words(text)


def test_a_timeline_shows_speaking_as_work_and_not_as_queueing(cluster):
    reply = cluster.http.post("/v1/audio/speech", json={"input": SENTENCE}).raise_for_status()
    spans = {span["name"]: span for span in timeline(cluster, reply.headers["x-request-id"])["spans"]}
    assert list(spans) == ["prepare", "queue", "media", "reply"]
    assert spans["queue"]["end"] == spans["media"]["start"] < spans["media"]["end"]
    assert [spans["media"]["worker"]] == [each["id"] for each in cluster.listing() if each["role"] == "speak"]


def test_a_sentence_is_spoken_while_the_next_is_written(cluster):
    text = f"Good morning. {SENTENCE} {SENTENCE}"
    body = chat_body("hello", stream=True, modalities=["text", "audio"], audio={"format": "pcm16"}, **saying(text))
    with while_there(cluster.folder / "brake"), cluster.http.stream("POST", "/v1/chat/completions", json=body) as reply:
        choices = [chunk["choices"][0] for chunk in events(reply)]
    audio = [choice["delta"].get("audio", {}) for choice in choices]
    sounds = [place for place, each in enumerate(audio) if "data" in each]
    assert len(sounds) == 3
    assert len("".join(each.get("transcript", "") for each in audio[: sounds[0]])) < len(text) - len(SENTENCE)
    assert "".join(each.get("transcript", "") for each in audio) == text
    assert [choice["finish_reason"] for choice in choices].index("stop") == len(choices) - 1
    first = as_wav(b"".join(base64.b64decode(audio[place]["data"]) for place in sounds[:2]))
    assert words(transcribe(cluster, first).text) == words(f"Good morning. {SENTENCE}")


def test_speech_that_cannot_be_given_is_refused_before_the_answer(cluster):
    spoken = {"modalities": ["text", "audio"]}
    assert refusal(post_chat(cluster, "hi", **spoken, audio={"voice": "nobody"})).startswith("voice: ")
    assert refusal(post_chat(cluster, "hi", **spoken, audio={"format": "mp3"}, stream=True)).startswith("audio.format")
    assert refusal(post_chat(cluster, "hi", **spoken, n=2)).startswith("n: ")
    assert refusal(post_chat(cluster, "hi", audio={"voice": "alloy"})).startswith("audio: ")


def test_every_pool_is_a_listed_model(cluster):
    assert {each["id"] for each in accepted(cluster.http.get("/v1/models"))["data"]} == {"tiny", WHISPER, VOICE}
    assert cluster.client.models.retrieve(VOICE).id == VOICE


@pytest.mark.parametrize("path", ["/v1/audio/speech", "/v1/audio/transcriptions"])
def test_the_example_in_the_docs_is_answered(cluster, path):
    assert cluster.http.post(path, json=example_of(cluster, path)).status_code == 200
