"""Images, sounds and clips as users have them, and the parts of messages that carry them."""

import base64
import io
import struct
import zlib

import av
import numpy as np
from PIL import Image


def random_image(seed, size=(64, 64)):
    """Smooth, so that it survives lossy formats."""
    colours = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), np.uint8)
    return Image.fromarray(colours).resize(size, Image.Resampling.BICUBIC)


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def opened(data):
    return Image.open(io.BytesIO(base64.b64decode(data.rpartition(",")[2]) if isinstance(data, str) else data))


def distance(one, other):
    """The mean difference of two images, out of 255."""
    return np.abs(np.asarray(one, float) - np.asarray(other, float)).mean()


def png_that_claims(width, height):
    data = saved(random_image(0))
    head = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + head + struct.pack(">I", zlib.crc32(head)) + data[33:]


def data_url(data, kind="image/png"):
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"


def as_part(each, **options):
    """A string is text, and an image or its file is an `image_url`."""
    if isinstance(each, dict):
        return each
    if isinstance(each, str):
        return {"type": "text", "text": each}
    return {
        "type": "image_url",
        "image_url": {"url": data_url(each if isinstance(each, bytes) else saved(each)), **options},
    }


def video_part(data):
    return {"type": "video_url", "video_url": {"url": data_url(data, "video/mp4")}}


def audio_part(data):
    return {"type": "input_audio", "input_audio": {"data": base64.b64encode(data).decode(), "format": "wav"}}


def _add_sound(file, codec, samples, rate, target_rate, layout):
    stream = file.add_stream(codec, rate=target_rate, layout=layout)
    frame = av.AudioFrame.from_ndarray(samples[None], format="s16", layout="mono")
    frame.sample_rate, frame.pts = rate, 0
    return lambda: file.mux([*stream.encode(frame), *stream.encode(None)])


def sound_file(samples, container="wav", codec="pcm_s16le", rate=24000, layout="mono"):
    """From int16 at 24 kHz."""
    with av.open(written := io.BytesIO(), "w", format=container) as file:
        _add_sound(file, codec, samples, 24000, rate, layout)()
    return written.getvalue()


def clip(images, fps=4, samples=None, container="mp4", codec="libx264"):
    with av.open(written := io.BytesIO(), "w", format=container) as file:
        stream = file.add_stream(codec, rate=fps, options={"crf": "10"})
        stream.width, stream.height, stream.pix_fmt = *images[0].size, "yuv420p"
        write_sound = None if samples is None else _add_sound(file, "aac", samples, 24000, 44100, "stereo")
        for image in images:
            file.mux(stream.encode(av.VideoFrame.from_image(image)))
        file.mux(stream.encode(None))
        if write_sound:
            write_sound()
    return written.getvalue()


def trimmed(data, frames):
    """As an editor cuts off the start without encoding again: the frames stay, and an edit list hides them."""
    with av.open(io.BytesIO(data)) as old, av.open(written := io.BytesIO(), "w", format="mp4") as new:
        source = old.streams.video[0]
        stream, shift = new.add_stream_from_template(source), int(frames / source.average_rate / source.time_base)
        for packet in (each for each in old.demux(source) if each.size):
            packet.pts, packet.dts, packet.stream = packet.pts - shift, packet.dts - shift, stream
            new.mux(packet)
    return written.getvalue()


def frames_of(data):
    with av.open(io.BytesIO(data)) as file:
        return [frame.to_image() for frame in file.decode(video=0)]


def sound_in(data):
    """Its codec, and its length in seconds."""
    with av.open(io.BytesIO(data)) as file:
        seconds = sum(frame.samples / frame.sample_rate for frame in file.decode(audio=0))
        return file.streams.audio[0].codec_context.codec.canonical_name, seconds
