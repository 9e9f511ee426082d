"""Samples frames from video files, and encodes generated frames as MP4."""

import io
from collections.abc import Iterable, Iterator
from fractions import Fraction
from typing import NamedTuple

import av
import numpy as np
from PIL import Image

from baton.media_worker.audio_io import AudioTrack
from baton.media_worker.containers import check_seconds, opened
from baton.media_worker.image_io import check_pixels
from baton.media_worker.settings import MediaSettings
from baton.protocol.media import InvalidTask
from baton.worker.task_runner import ReportProgress

_FRAMES_PER_REPORT = 50
_USUAL_FRAME_RATE = Fraction(24)


class SampledVideo(NamedTuple):
    frames: list[Image.Image]
    times: list[float]
    """Each frame's time in seconds, counted from the first."""
    duration: float


def sample_frames(data: bytes, limits: MediaSettings, report: ReportProgress) -> SampledVideo:
    """Returns evenly spaced frames of a video, from its first frame to its last."""
    count, frames, times = _count_frames(data, limits), [], []
    sampled = set(np.linspace(0, count - 1, limits.video_sample_frames).round().astype(int).tolist())
    with opened(data, limits.max_input_seconds, limits.max_input_pixels) as file:
        file.streams.video[0].codec_context.options = {"max_pixels": str(min(2 * limits.max_input_pixels, 2**31 - 1))}
        usual_gap = 1 / (file.streams.video[0].guessed_rate or _USUAL_FRAME_RATE)
        for number, (frame, time) in zip(range(count), _timed(file.decode(video=0), usual_gap), strict=False):
            check_pixels(frame.width, frame.height, limits.max_input_pixels)
            if number % _FRAMES_PER_REPORT == 0:
                report(number / count)
            if number in sampled:
                frames.append(Image.fromarray(frame.to_ndarray(format="rgb24")).rotate(frame.rotation, expand=True))
                times.append(float(time))
    if not frames:
        raise InvalidTask("The video has no frames that can be decoded.")
    return SampledVideo(frames, times, times[-1] * count / max(1, count - 1))


def _timed(frames: Iterable[av.VideoFrame], usual_gap: Fraction) -> Iterator[tuple[av.VideoFrame, Fraction]]:
    """Gives each frame its time from the first. Some have no timestamp, and those of joined files start over."""
    time, offset = -usual_gap, None
    for frame in frames:
        stamp = frame.pts * frame.time_base if frame.pts is not None and frame.time_base else None
        if stamp is not None and offset is not None and stamp - offset > time:
            time = stamp - offset
        else:
            time += usual_gap
            offset = offset if stamp is None else stamp - time
        yield frame, time


def _count_frames(data: bytes, limits: MediaSettings) -> int:
    """Counts a video's frames from its packets and checks the limits, without decoding any frame."""
    with opened(data, limits.max_input_seconds, limits.max_input_pixels) as file:
        if not file.streams.video or not (stream := file.streams.video[0]).codec_context:
            raise InvalidTask("The file has no video that can be decoded.")
        check_pixels(stream.width, stream.height, limits.max_input_pixels)
        count, discarded, start = 0, 0, stream.start_time or 0
        for packet in file.demux(stream):
            if packet.size > 0:
                count += 1
            if packet.is_discard:  # A trimmed file keeps frames that are never shown.
                discarded += 1
            check_seconds(float(((packet.pts or start) - start) * (stream.time_base or 0)), limits.max_input_seconds)
            if count > limits.max_input_frames:
                raise InvalidTask(f"The video has over {limits.max_input_frames} frames; send it in parts.")
    return count - discarded


def write_video(frames: np.ndarray, fps: int, audio: tuple[np.ndarray, int] | None) -> bytes:
    """Encodes uint8 frames of shape [frame, row, column, RGB] as H.264 in MP4.

    `audio` is float32 samples of shape [channel, time], and their sample rate.
    """
    with av.open(buffer := io.BytesIO(), "w", format="mp4") as file:
        stream = file.add_stream("libx264", rate=fps, options={"crf": "18", "preset": "veryfast"})
        assert isinstance(stream, av.VideoStream)
        stream.height, stream.width, stream.pix_fmt = frames.shape[1], frames.shape[2], "yuv420p"
        track = AudioTrack(file, "aac", *audio) if audio else None
        for pixels in frames:
            file.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
        file.mux(stream.encode(None))
        if track:
            track.write()
    return buffer.getvalue()
