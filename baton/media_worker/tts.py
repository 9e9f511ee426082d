"""Text to speech (TTS) with a Piper voice. piper-tts is under the GPL, so no other module imports it."""

import os
import re
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # onnxruntime reads this when it is imported.

import onnxruntime
from piper import PiperConfig, PiperVoice, SynthesisConfig

from baton.engine.checkpoint.files import find, read_json
from baton.media_worker.audio_io import to_speech_pcm, write_speech
from baton.protocol.media import SAMPLE_RATE, EncodeAudio, InvalidTask, MediaFile, Synthesize, TaskInput, TaskResult
from baton.runtime.startup import StartupError, first_line
from baton.worker.task_runner import ReportProgress

_VOICES = "rhasspy/piper-voices"
_PAUSE = bytes(2 * (SAMPLE_RATE // 4))
"""The silence before each sentence. Piper starts to speak at once, and listeners would miss the first word."""
_OPENAI_VOICES = "alloy ash ballad cedar coral default echo fable marin nova onyx sage shimmer verse"


def fetch_voice(model: str, revision: str | None) -> Path:
    """Returns a voice's .onnx file. `model` is such a file with its .json beside it, or the name of a Piper voice."""
    if model.endswith(".onnx"):
        return Path(model).expanduser()
    repository, _, voice = model.rpartition(":")
    if not (match := re.fullmatch(r"(([a-z]+)_[A-Z]+)-(\w+)-(\w+)", voice)):
        raise StartupError(f"{model} is no Piper voice; give a name like en_US-ljspeech-medium, or an .onnx file")
    file = f"{match[2]}/{match[1]}/{match[3]}/{match[4]}/{voice}.onnx"
    return find(repository or _VOICES, revision, f"{file}.json", [file, f"{file}.json"], lambda _: None, True) / file


class TtsRunner:
    """Runs `Synthesize` tasks on a Piper voice, and `EncodeAudio` tasks, which only write a file."""

    def __init__(self, path: Path, name: str, threads: int) -> None:
        config = read_json(path.with_name(f"{path.name}.json"))
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # Other workers share these cores.
        onnxruntime.set_seed(0)
        try:
            session = onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
            self._voice = PiperVoice(session, PiperConfig.from_dict(config))
        except Exception as error:  # onnxruntime raises many kinds of error.
            raise StartupError(f"cannot load the voice {path} ({first_line(error)[:200]}); download it again") from None
        self._speakers = self._voice.config.speaker_id_map
        self._default_voice_names = {None, name, path.stem, *_OPENAI_VOICES.split()}

    def __call__(self, work: TaskInput, report: ReportProgress) -> TaskResult:
        if isinstance(work, EncodeAudio):
            return TaskResult(files=[MediaFile(write_speech(work.pcm, work.format))])
        assert isinstance(work, Synthesize)
        if work.voice not in self._default_voice_names and work.voice not in self._speakers:
            names = ", ".join(["default", *list(self._speakers)[:20]])
            raise InvalidTask(f"The model has no voice {str(work.voice)[:100]!r}; use {names}.", "voice")
        options = SynthesisConfig(self._speakers.get(work.voice or ""), self._voice.config.length_scale / work.speed)
        text = re.sub(r"\[(?=\[)|[\x00-\x08]", " ", work.text)  # Piper would read [[...]] as phonemes.
        pieces = []
        for chunk in self._voice.synthesize(text, options):
            report(0.0)
            pieces.append(_PAUSE + to_speech_pcm(chunk.audio_int16_array, chunk.sample_rate))
        return TaskResult(files=[MediaFile(write_speech(b"".join(pieces), work.format))])
