"""POST /v1/audio/transcriptions and /v1/audio/speech"""

import html
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from baton.protocol.media import AudioFormat, Synthesize, Transcribe, Transcript
from baton.router.apis.openai.media.diffusion_request import Upload
from baton.router.apis.openai.media.handler import MediaHandler, MediaRequest, pool_for, run_task, send_file, send_json
from baton.router.apis.openai.messages import voice_name
from baton.router.apis.openai.renderer import as_events
from baton.router.http.dialects import Refusal
from baton.router.serving.attachments import read_all
from baton.router.validation import Json

_TYPES = {"mp3": "audio/mpeg", "opus": "audio/ogg", "aac": "audio/aac", "flac": "audio/flac", "wav": "audio/wav"}


Voice = Annotated[str, Field(max_length=256), BeforeValidator(voice_name)]


class TranscriptionRequest(MediaRequest):
    refused = {
        **dict.fromkeys(["include", "known_speaker_names", "known_speaker_references"], Refusal("leave it out")),
        "keywords": Refusal("put them in prompt"),
        "languages": Refusal("use language"),
        "timestamp_granularities": Refusal("only segments are timed", ([], "segment", ["segment"])),
    }
    file: Upload
    language: str | None = Field(None, max_length=20)
    prompt: str | None = Field(None, max_length=10_000)
    temperature: float = Field(0, ge=0, le=1)
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json"] = "json"
    stream: bool = False
    """The text then comes as server-sent events, but still all at once."""


class SpeechRequest(MediaRequest):
    refused = {"instructions": Refusal("a Piper voice has one manner; leave it out")}
    input: str = Field(min_length=1, max_length=4096)
    voice: Voice | None = None
    response_format: AudioFormat = "mp3"
    speed: float = Field(1, ge=0.25, le=4)
    stream_format: Literal["audio", "sse"] = "audio"


class TranscriptionHandler(MediaHandler):
    async def serve(self) -> None:
        request = await self.read(TranscriptionRequest)
        pool = pool_for(self, "transcribe", request.model)
        (data,) = await read_all([(request.file, "file")], self.app_state.media)
        work = Transcribe(data, request.language, request.prompt, request.temperature)
        transcript, form = (await run_task(self, pool, work, "file")).transcript, request.response_format
        assert transcript
        if request.stream:
            delta = {"type": "transcript.text.delta", "delta": transcript.text}
            events = as_events([delta, {"type": "transcript.text.done", "text": transcript.text}])
            await send_file(self, events, "text/event-stream")
        elif form in ("json", "verbose_json"):
            brief = {"text": transcript.text, "usage": {"type": "duration", "seconds": transcript.seconds}}
            await send_json(self, brief | (_details(transcript) if form == "verbose_json" else {}))
        else:
            text = f"{transcript.text}\n" if form == "text" else _subtitles(transcript, form == "vtt")
            await send_file(self, text.encode(), f"text/{'vtt' if form == 'vtt' else 'plain'}; charset=utf-8")


def _details(transcript: Transcript) -> Json:
    segments = [
        {"id": number, "start": each.start, "end": each.end, "text": each.text, "tokens": each.tokens}
        for number, each in enumerate(transcript.segments)
    ]
    return {"task": "transcribe", "language": transcript.language, "duration": transcript.seconds, "segments": segments}


def _subtitles(transcript: Transcript, is_vtt: bool) -> str:
    def stamp(seconds: float) -> str:
        whole, thousandths = divmod(round(1000 * seconds), 1000)
        return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{'.' if is_vtt else ','}{thousandths:03}"

    cues = ["WEBVTT"] if is_vtt else []
    for number, segment in enumerate(transcript.segments, 1):
        text = " ".join(segment.text.split())
        cues.append(
            f"{number}\n{stamp(segment.start)} --> {stamp(segment.end)}\n{html.escape(text, False) if is_vtt else text}"
        )
    return "".join(f"{cue}\n\n" for cue in cues)


class SpeechHandler(MediaHandler):
    async def serve(self) -> None:
        request = await self.read(SpeechRequest)
        work = Synthesize(request.input, request.voice, request.response_format, request.speed)
        data = (await run_task(self, pool_for(self, "speak", request.model), work, "input")).files[0].data
        if request.stream_format == "sse":
            events: list[Json] = [{"type": "speech.audio.delta", "audio": data}, {"type": "speech.audio.done"}]
            await send_file(self, as_events(events), "text/event-stream")
        else:
            await send_file(self, data, _TYPES.get(request.response_format, "audio/pcm"))
