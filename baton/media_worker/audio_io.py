"""Reads and writes sound."""

import io
from collections.abc import Iterator
from fractions import Fraction
from itertools import groupby

import av
import numpy as np
from av.container import InputContainer, OutputContainer

from baton.media_worker.containers import check_seconds, opened
from baton.media_worker.settings import MediaSettings
from baton.protocol.media import SAMPLE_RATE, AudioFormat, InvalidTask

_MOST_SKIPPED = 0.02
_CONTAINERS = {
    "mp3": ("mp3", "libmp3lame"),
    "opus": ("ogg", "libopus"),
    "aac": ("adts", "aac"),
    "flac": ("flac", "flac"),
    "wav": ("wav", "pcm_s16le"),
}


def _decoded(file: InputContainer) -> Iterator[av.AudioFrame]:
    """As players do, it skips a few bad packets: padding and tags in an MP3 look like them."""
    if not (file.streams.audio and (decoder := file.streams.audio[0].codec_context)):
        return
    decoder.options = {"err_detect": "crccheck+explode"} if decoder.name == "flac" else {}  # MP3s' sums are often wrong
    good = bad = 0
    for packet in file.demux(audio=0):
        try:
            frames = [frame for frame in packet.decode() if isinstance(frame, av.AudioFrame)]
        except av.InvalidDataError:
            bad += 1
            continue
        good += len(frames)
        yield from frames
    if bad > _MOST_SKIPPED * good + bool(good):
        raise InvalidTask(f"The file is damaged: {bad} of its {good + bad} packets of sound cannot be decoded.")


def read_audio(data: bytes, rate: int, limits: MediaSettings, may_be_silent: bool = False) -> np.ndarray:
    """Mono float32 at that rate."""
    pieces, seconds = [], 0.0
    with opened(data, limits.max_input_seconds, limits.max_input_pixels) as file:
        # Files that were joined may change their rate half way.
        for _, frames in groupby(
            _decoded(file), lambda frame: (frame.sample_rate, frame.layout.name, frame.format.name)
        ):
            resampler = av.AudioResampler("flt", "mono", rate)
            for frame in frames:
                frame.pts = None
                check_seconds(seconds := seconds + frame.samples / frame.sample_rate, limits.max_input_seconds + 1e-6)
                pieces += [each.to_ndarray()[0] for each in resampler.resample(frame)]
            pieces += [each.to_ndarray()[0] for each in resampler.resample(None)]
    if not (pieces or may_be_silent):
        raise InvalidTask("The file has no sound.")
    samples: np.ndarray = np.nan_to_num(np.concatenate([np.zeros(0, np.float32), *pieces])).clip(-1, 1)
    return samples


def _frame(samples: np.ndarray, rate: int) -> av.AudioFrame:
    """`samples` is [channel, time], as int16 or float32."""
    kind, layout = "s16p" if samples.dtype == np.int16 else "fltp", "mono" if len(samples) == 1 else "stereo"
    frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples), format=kind, layout=layout)
    frame.sample_rate, frame.pts, frame.time_base = rate, 0, Fraction(1, rate)
    return frame


def as_speech(samples: np.ndarray, rate: int) -> bytes:
    resampler = av.AudioResampler("s16", "mono", SAMPLE_RATE)
    frames = [*resampler.resample(_frame(samples[None], rate)), *resampler.resample(None)]
    return b"".join(frame.to_ndarray().tobytes() for frame in frames)


class Track:
    """It is made before anything is written to the file."""

    def __init__(self, file: OutputContainer, codec: str, samples: np.ndarray, rate: int) -> None:
        self._file, self._frame = file, _frame(samples, rate)
        stream = file.add_stream(codec, rate=rate, layout=self._frame.layout.name)
        assert isinstance(stream, av.AudioStream)
        self._stream = stream

    def write(self) -> None:
        self._file.mux([*self._stream.encode(self._frame), *self._stream.encode(None)])


def write_speech(pcm: bytes, kind: AudioFormat) -> bytes:
    if kind == "pcm":
        return pcm
    container, codec = _CONTAINERS[kind]
    with av.open(written := io.BytesIO(), "w", format=container) as file:
        silence = bytes(SAMPLE_RATE // 5)  # a file with nothing in it would not open
        Track(file, codec, np.frombuffer(pcm or silence, np.int16)[None], SAMPLE_RATE).write()
    return written.getvalue()
