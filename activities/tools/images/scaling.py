"""Checking, scaling and re-encoding an image so that every provider accepts it. Import this lazily: it loads Pillow."""

import io
import struct
from contextlib import suppress
from dataclasses import dataclass
from typing import BinaryIO, cast

from PIL import Image, ImageCms, ImageOps, ImageStat, UnidentifiedImageError

from dawam.activities.tools.files.access import UnusableFileError

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
MAX_FILE_BYTES = 256_000_000
MAX_PIXELS = 80_000_000
MAX_SIDE = 2000
MAX_ENCODED_BYTES = 5_000_000 // 4 * 3
"""The most bytes that fit in 5 MB of base64."""

_TOO_LARGE = f"over the limit of {MAX_PIXELS // 1_000_000} million pixels. Crop it or scale it down"


@dataclass(frozen=True, slots=True)
class Prepared:
    data: bytes
    media_type: str
    description: str
    """The original's format and size, and how this differs from it."""


def prepare_image(file: BinaryIO) -> Prepared:
    """Raises UnusableFileError for anything but an image within the limits."""
    if file.seek(0, io.SEEK_END) > MAX_FILE_BYTES:
        raise UnusableFileError(f"it is over the limit of {MAX_FILE_BYTES // 1_000_000} MB. Scale it down")
    file.seek(0)
    try:
        with Image.open(file, formats=FORMATS) as image:
            return _prepare(image)
    except UnidentifiedImageError:
        raise UnusableFileError("it is not a PNG, JPEG, WebP, GIF, BMP or TIFF image. Convert it to one") from None
    except Image.DecompressionBombError:
        raise UnusableFileError(f"it is {_TOO_LARGE}") from None
    except (OSError, ValueError, SyntaxError, EOFError, struct.error) as error:
        raise UnusableFileError(f"the image is damaged: {error}") from None


def _prepare(image: Image.Image) -> Prepared:
    width, height = image.size
    if width * height > MAX_PIXELS:
        raise UnusableFileError(f"at {width}x{height} it is {_TOO_LARGE}")
    kind = "JPEG" if image.format == "MPO" else image.format  # A phone's JPEG, with a depth map or the like.
    notes = ["first frame only"] if kind != "JPEG" and getattr(image, "is_animated", False) else []

    image.draft(None, (MAX_SIDE, MAX_SIDE))
    stored_size = image.size
    ImageOps.exif_transpose(image, in_place=True)
    if image.size != stored_size:
        width, height = height, width

    image = _eight_bit(_in_srgb(image))
    image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    image.thumbnail((MAX_SIDE, MAX_SIDE), Image.Resampling.LANCZOS)
    if image.size != (width, height):
        notes.append(f"shown at {image.width}x{image.height}")
    if image.mode == "RGBA" and (backdrop := _backdrop(image)):
        image = Image.alpha_composite(Image.new("RGBA", image.size, backdrop), image)
        notes.append(f"transparency shown as {backdrop}")
    image = image.convert("RGB")
    image.info.clear()

    data, media_type = _encode(image, lossless=kind != "JPEG")
    return Prepared(data, media_type, ", ".join([f"{kind}, {width}x{height}", *notes]))


def _in_srgb(image: Image.Image) -> Image.Image:
    """Providers ignore a colour profile, so it is applied here. A damaged one is ignored, as viewers do."""
    if (profile := image.info.get("icc_profile")) and image.mode in ("RGB", "RGBA", "CMYK"):
        mode = "RGBA" if image.has_transparency_data else "RGB"
        source = image if image.mode in (mode, "CMYK") else image.convert(mode)
        with suppress(ImageCms.PyCMSError):
            srgb = ImageCms.createProfile("sRGB")
            return ImageCms.profileToProfile(source, io.BytesIO(profile), srgb, outputMode=mode) or image
    return image


def _eight_bit(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips deep greys at 255, which leaves a white picture."""
    if image.mode.startswith("I;16"):
        return image.convert("I").point(lambda value: value / 257).convert("L")
    if image.mode in ("I", "F"):  # These have no fixed range.
        low, high = cast(tuple[float, float], image.getextrema())
        scale = 255 / (high - low or 1)
        return image.convert("F").point(lambda value: (value - low) * scale).convert("L")
    return image


def _backdrop(image: Image.Image) -> str | None:
    """A background that contrasts with a partly transparent image. Providers would pick their own, or drop alpha."""
    alpha = image.getchannel("A")
    if alpha.getextrema() == (255, 255):
        return None
    visible = ImageStat.Stat(image.convert("L"), alpha)
    is_pale = visible.count[0] and visible.extrema[0][0] > 200
    return "black" if is_pale else "white"


def _encode(image: Image.Image, lossless: bool) -> tuple[bytes, str]:
    if lossless:
        image.save(buffer := io.BytesIO(), "PNG", compress_level=3)
        if buffer.tell() <= MAX_ENCODED_BYTES:
            return buffer.getvalue(), "image/png"
    for quality in (90, 75, 50):  # At 50, even noise takes half of the limit.
        image.save(buffer := io.BytesIO(), "JPEG", quality=quality)
        if buffer.tell() <= MAX_ENCODED_BYTES:
            break
    return buffer.getvalue(), "image/jpeg"
