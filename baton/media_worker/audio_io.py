"""Decodes, resamples and encodes audio."""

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

_MAX_BAD_PACKET_RATIO = 0.02
_CONTAINERS = {
    "mp3": ("mp3", "libmp3lame"),
    "opus": ("ogg", "libopus"),
    "aac": ("adts", "aac"),
    "flac": ("flac", "flac"),
    "wav": ("wav", "pcm_s16le"),
}


def _decode_frames(file: InputContainer) -> Iterator[av.AudioFrame]:
    """Yields the first audio track's frames.

    Like a player, it skips a few bad packets, because padding and tags in an MP3 look like them.
    """
    if not (file.streams.audio and (decoder := file.streams.audio[0].codec_context)):
        return
    # Only FLAC's checksums are verified, because those of MP3s are often wrong.
    decoder.options = {"err_detect": "crccheck+explode"} if decoder.name == "flac" else {}
    good = bad = 0
    for packet in file.demux(audio=0):
        try:
            frames = [frame for frame in packet.decode() if isinstance(frame, av.AudioFrame)]
        except av.InvalidDataError:
            bad += 1
            continue
        good += len(frames)
        yield from frames
    max_bad = _MAX_BAD_PACKET_RATIO * good + 1 if good else 0
    if bad > max_bad:
        raise InvalidTask(f"The file is damaged: {bad} of its {good + bad} packets of sound cannot be decoded.")


def read_audio(data: bytes, rate: int, limits: MediaSettings, may_be_silent: bool = False) -> np.ndarray:
    """Decodes a file's audio into mono float32 samples at the given sample rate."""
    pieces, seconds = [], 0.0
    with opened(data, limits.max_input_seconds, limits.max_input_pixels) as file:
        # A file that was concatenated from others may change its sample rate midway.
        for _, frames in groupby(
            _decode_frames(file), lambda frame: (frame.sample_rate, frame.layout.name, frame.format.name)
        ):
            resampler = av.AudioResampler("flt", "mono", rate)
            for frame in frames:
                frame.pts = None
                seconds += frame.samples / frame.sample_rate
                check_seconds(seconds, limits.max_input_seconds + 1e-6)
                pieces += [resampled.to_ndarray()[0] for resampled in resampler.resample(frame)]
            pieces += [resampled.to_ndarray()[0] for resampled in resampler.resample(None)]
    if not (pieces or may_be_silent):
        raise InvalidTask("The file has no sound.")
    samples: np.ndarray = np.nan_to_num(np.concatenate([np.zeros(0, np.float32), *pieces])).clip(-1, 1)
    return samples


def _frame(samples: np.ndarray, rate: int) -> av.AudioFrame:
    """Wraps int16 or float32 samples of shape [channel, time] in a frame."""
    sample_format = "s16p" if samples.dtype == np.int16 else "fltp"
    layout = "mono" if len(samples) == 1 else "stereo"
    frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples), format=sample_format, layout=layout)
    frame.sample_rate, frame.pts, frame.time_base = rate, 0, Fraction(1, rate)
    return frame


def to_speech_pcm(samples: np.ndarray, rate: int) -> bytes:
    """Resamples mono audio into 16-bit PCM at `SAMPLE_RATE`, which is how the API returns speech."""
    resampler = av.AudioResampler("s16", "mono", SAMPLE_RATE)
    frames = [*resampler.resample(_frame(samples[None], rate)), *resampler.resample(None)]
    return b"".join(frame.to_ndarray().tobytes() for frame in frames)


class AudioTrack:
    """An audio stream in an output file. It must be created before anything is written to that file."""

    def __init__(self, file: OutputContainer, codec: str, samples: np.ndarray, rate: int) -> None:
        self._file, self._frame = file, _frame(samples, rate)
        stream = file.add_stream(codec, rate=rate, layout=self._frame.layout.name)
        assert isinstance(stream, av.AudioStream)
        self._stream = stream

    def write(self) -> None:
        self._file.mux([*self._stream.encode(self._frame), *self._stream.encode(None)])


def write_speech(pcm: bytes, audio_format: AudioFormat) -> bytes:
    if audio_format == "pcm":
        return pcm
    container, codec = _CONTAINERS[audio_format]
    with av.open(buffer := io.BytesIO(), "w", format=container) as file:
        silence = bytes(SAMPLE_RATE // 5)  # A file with no samples would not open.
        AudioTrack(file, codec, np.frombuffer(pcm or silence, np.int16)[None], SAMPLE_RATE).write()
    return buffer.getvalue()
