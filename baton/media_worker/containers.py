"""Opens the sound and video files that clients send."""

import io
from collections.abc import Iterator
from contextlib import contextmanager

import av
from av.container import InputContainer

from baton.protocol.media import InvalidTask
from baton.runtime.startup import first_line

_OPTIONS = {
    # Others, such as playlists, would have FFmpeg open whatever files and URLs they name.
    "format_whitelist": "wav,mp3,flac,ogg,aac,aiff,mov,matroska,avi,mpeg,mpegts,gif",
    "protocol_whitelist": "none",
}


@contextmanager
def opened(data: bytes, max_seconds: float, max_pixels: int) -> Iterator[InputContainer]:
    """A file that says that it is too long is refused at once. The caller still has to count, since it may lie."""
    try:
        limit = {"max_pixels": str(min(2 * max_pixels, 2**31 - 1))}  # opening decodes a frame or two
        with av.open(
            io.BytesIO(data), "r", container_options=_OPTIONS, options=limit, metadata_errors="ignore"
        ) as file:
            check_seconds((file.duration or 0) / av.time_base, max_seconds)
            yield file
    except (av.FFmpegError, ValueError, OSError) as error:
        cause = getattr(error, "strerror", None) or first_line(error)
        raise InvalidTask(f"The file is damaged, or is no usual sound or video file ({cause[:100]}).") from None


def check_seconds(seconds: float, most: float) -> None:
    if seconds > most:
        raise InvalidTask(f"The file is longer than the limit of {most:g} s; send it in parts.")
