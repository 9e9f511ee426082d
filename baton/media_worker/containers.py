"""Opens the audio and video files that clients send, with FFmpeg."""

import io
from collections.abc import Iterator
from contextlib import contextmanager

import av
from av.container import InputContainer

from baton.protocol.media import InvalidTask
from baton.runtime.startup import first_line

_OPTIONS = {
    # Other formats, such as playlists, would make FFmpeg open whatever files and URLs they name.
    "format_whitelist": "wav,mp3,flac,ogg,aac,aiff,mov,matroska,avi,mpeg,mpegts,gif",
    "protocol_whitelist": "none",
}


@contextmanager
def opened(data: bytes, max_seconds: float, max_pixels: int) -> Iterator[InputContainer]:
    """Opens a file, and turns any error in reading it into `InvalidTask`.

    A file whose header says that it is too long is refused at once. The caller must still measure the length as it
    decodes, since the header may be false.
    """
    try:
        limit = {"max_pixels": str(min(2 * max_pixels, 2**31 - 1))}  # Opening a file decodes a frame or two.
        with av.open(
            io.BytesIO(data), "r", container_options=_OPTIONS, options=limit, metadata_errors="ignore"
        ) as file:
            check_seconds((file.duration or 0) / av.time_base, max_seconds)
            yield file
    except (av.FFmpegError, ValueError, OSError) as error:
        cause = getattr(error, "strerror", None) or first_line(error)
        raise InvalidTask(f"The file is damaged, or is no usual sound or video file ({cause[:100]}).") from None


def check_seconds(seconds: float, max_seconds: float) -> None:
    if seconds > max_seconds:
        raise InvalidTask(f"The file is longer than the limit of {max_seconds:g} s; send it in parts.")
