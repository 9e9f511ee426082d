"""Reads and writes image files."""

import io
import struct

from PIL import Image, ImageOps, UnidentifiedImageError

from baton.protocol.media import ImageFormat, InvalidTask
from baton.runtime.startup import first_line

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
Image.MAX_IMAGE_PIXELS = None  # `check_pixels` replaces Pillow's limit with one that the operator sets.


def open_image(data: bytes, max_pixels: int, param: str | None = None) -> Image.Image:
    """Decodes an image, or an animation's first frame, and turns it upright as its EXIF data says.

    The result is in RGBA if it has any transparency, and otherwise in RGB. An error names the request field `param`.
    """
    try:
        image: Image.Image = Image.open(io.BytesIO(data), formats=_FORMATS)
        check_pixels(image.width, image.height, max_pixels, param)
        image = ImageOps.exif_transpose(image)
        if image.mode.startswith("I"):  # This is 16-bit grey, which `convert` would clip at 255.
            image = image.convert("I").point(lambda value: value / 257)
        return image.convert("RGBA" if image.has_transparency_data else "RGB")
    except UnidentifiedImageError:
        raise InvalidTask("The image is not a PNG, JPEG, WebP, GIF or BMP file.", param) from None
    except (OSError, ValueError, SyntaxError, EOFError, TypeError, struct.error) as error:
        raise InvalidTask(f"The image is damaged ({first_line(error)[:100]}).", param) from None


def read_image(data: bytes, max_pixels: int, param: str | None = None) -> Image.Image:
    """Decodes an image into RGB, with a white background where it is transparent."""
    image = open_image(data, max_pixels, param)
    if image.mode == "RGBA":
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    return image


def read_mask(data: bytes, max_pixels: int) -> Image.Image:
    """Decodes an inpainting mask into one that is white where the image may change.

    A file marks that area by being transparent there. A file with no transparency marks it in white.
    """
    image = open_image(data, max_pixels, "mask")
    if image.mode == "RGBA" and (alpha := image.getchannel("A")).getextrema() != (255, 255):
        return ImageOps.invert(alpha)
    return image.convert("L")


def check_pixels(width: int, height: int, max_pixels: int, param: str | None = None) -> None:
    if width * height > max_pixels:
        raise InvalidTask(f"{width}x{height} is over the limit of {max_pixels} pixels; make it smaller.", param)


def write_image(image: Image.Image, image_format: ImageFormat = "png", quality: int = 100) -> bytes:
    image.save(file := io.BytesIO(), image_format, quality=quality, compress_level=1)
    return file.getvalue()
