import base64
import io
import os
import random

import pytest
from PIL import Image, ImageCms

from dawam.store.blobs.base import get_blob


async def view(bench, image, format="PNG", **options):
    """What the model is told, and what it sees."""
    image.save(bench.workspace / "picture.dat", format, **options)
    result = await bench.call("ViewImage", path="picture.dat")
    assert not result.is_error, result.text
    (reference,) = result.images
    data = await get_blob(bench.store, reference.blob)
    seen = Image.open(io.BytesIO(data))
    assert (reference.size, reference.media_type) == (len(data), Image.MIME[seen.format])
    assert seen.format in ("PNG", "JPEG") and seen.mode == "RGB" and max(seen.size) <= 2000
    assert len(base64.b64encode(data)) <= 5_000_000 and len(result.to_json()) < 1000
    return result.text, seen


def near(*colour):
    return pytest.approx(colour, abs=8)


@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF"])
async def test_format_is_known_by_content(bench, format):
    text, seen = await view(bench, Image.new("RGB", (30, 20), "red"), format)
    assert text == f"picture.dat: {format}, 30x20"
    assert seen.getpixel((5, 5)) == near(255, 0, 0)


async def test_colour_profile_is_applied_unless_it_is_damaged(bench):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"swap").replace(b"bXYZ", b"rXYZ").replace(b"swap", b"bXYZ")
    for profile, colour in ((swapped, (0, 0, 255)), (b"damaged", (255, 0, 0))):
        _, seen = await view(bench, Image.new("RGB", (30, 20), "red"), icc_profile=profile)
        assert seen.getpixel((5, 5)) == near(*colour)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
async def test_exif_rotation_is_applied(bench, format):
    image = Image.new("RGB", (80, 40), "blue")
    image.paste("red", (0, 0, 40, 40))
    exif = Image.Exif()
    exif[0x0112] = 6
    text, seen = await view(bench, image, format, exif=exif)
    assert text.endswith("40x80") and seen.size == (40, 80) and not seen.getexif()
    assert (seen.getpixel((20, 10)), seen.getpixel((20, 70))) == (near(255, 0, 0), near(0, 0, 255))


@pytest.mark.parametrize(
    ("mode", "format", "value", "colour"),
    [
        ("CMYK", "JPEG", (0, 255, 255, 0), (255, 0, 0)),
        ("CMYK", "TIFF", (0, 255, 255, 0), (255, 0, 0)),
        ("I;16", "PNG", 0x8000, (127, 127, 127)),
        ("I;16B", "TIFF", 0x8080, (127, 127, 127)),
        ("1", "BMP", 1, (255, 255, 255)),
        ("RGBA", "PNG", (0, 0, 0, 0), (255, 255, 255)),
        ("LA", "PNG", (0, 128), (127, 127, 127)),
    ],
)
async def test_colour_survives_conversion(bench, mode, format, value, colour):
    _, seen = await view(bench, Image.new(mode, (8, 8), value), format)
    assert seen.getpixel((4, 4)) == near(*colour)


async def test_floating_point_greys_are_spread_over_the_range(bench):
    image = Image.new("F", (3, 1))
    image.putdata([0.0, 0.5, 1.0])
    _, seen = await view(bench, image, "TIFF")
    assert [seen.getpixel((x, 0))[0] for x in range(3)] == [0, 127, 255]


@pytest.mark.parametrize(("ink", "backdrop"), [("black", "white"), ("white", "black")])
async def test_drawing_on_transparency_stays_visible(bench, ink, backdrop):
    image = Image.new("RGBA", (8, 8))
    image.putpixel((4, 4), Image.new("RGBA", (1, 1), ink).getpixel((0, 0)))
    text, seen = await view(bench, image)
    assert f"transparency shown as {backdrop}" in text
    assert abs(seen.getpixel((4, 4))[0] - seen.getpixel((0, 0))[0]) == 255


async def test_animation_shows_its_first_frame_and_says_so(bench):
    first, second = Image.new("RGB", (8, 8), "red"), Image.new("RGB", (8, 8), "blue")
    text, seen = await view(bench, first, "GIF", save_all=True, append_images=[second])
    assert "first frame only" in text and seen.getpixel((0, 0)) == (255, 0, 0)


@pytest.mark.parametrize(
    ("format", "size", "shown"),
    [("PNG", (1170, 2532), (924, 2000)), ("JPEG", (4400, 4000), (2000, 1818)), ("PNG", (9000, 1), (2000, 1))],
)
async def test_large_image_is_scaled_and_its_original_size_reported(bench, format, size, shown):
    text, seen = await view(bench, Image.new("L", size), format)
    assert seen.size == shown
    assert text.endswith("{}x{}, shown at {}x{}".format(*size, *shown))


@pytest.mark.slow
@pytest.mark.parametrize(("side", "format"), [(1000, "PNG"), (2000, "JPEG")])
async def test_noise_is_stored_by_reference_within_the_size_limit(bench, side, format):
    noise = Image.frombytes("RGB", (side, side), random.Random(1).randbytes(side * side * 3))
    _, seen = await view(bench, noise, compress_level=0)
    assert (seen.format, seen.size) == (format, (side, side))


def truncated(path):
    Image.effect_noise((100, 100), 50).save(path, "PNG")
    os.truncate(path, 500)


def enormous(path):
    path.touch()
    os.truncate(path, 300_000_000)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda path: None, "No such file"),
        (lambda path: path.write_text("<svg/>"), "not a PNG, JPEG"),
        (lambda path: path.touch(), "not a PNG, JPEG"),
        (lambda path: path.mkdir(), "not a regular file"),
        (os.mkfifo, "not a regular file"),
        (lambda path: path.symlink_to("/dev/zero"), "not a regular file"),
        (lambda path: path.symlink_to(path), "symbolic links"),
        (truncated, "damaged"),
        (enormous, "256 MB"),
        (lambda path: Image.new("1", (9000, 9000)).save(path), "80 million pixels"),
        (lambda path: Image.new("1", (14000, 14000)).save(path), "80 million pixels"),
    ],
)
async def test_unusable_file_is_a_clear_error(bench, make, message):
    make(bench.workspace / "a.png")
    result = await bench.call("ViewImage", path="a.png")
    assert result.is_error and not result.images
    assert result.text.startswith("Cannot view a.png: ") and message in result.text
