"""Image files and arrays, loaded as a person sees them."""

import io
import os
import struct
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from slp_lightning.errors import InputError
from slp_lightning.preprocessing.inputs import EmbeddedImage
from slp_lightning.utils.limits import MAX_IMAGE_PIXELS

# Raster formats only: Pillow would hand a PostScript file to Ghostscript, whatever its suffix.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF", "JPEG2000")
_DECODING_ERRORS = (
    OSError, ValueError, SyntaxError, EOFError, IndexError, TypeError, struct.error,
    Image.DecompressionBombError,
)  # fmt: skip
_PILLOW_LIMIT_LOCK = threading.Lock()
_SHOWN_PROBLEMS = 10
# The value of white: of fractions, and of 8 to 16 bits. A deep file does not say which its camera used.
_WHITES = (1, 255, 1023, 4095, 16383, 65535)
_FIX_THE_ROWS = (
    "Restore these files or remove their rows. If the paths are relative to another folder, name it with "
    "--data.image_root."
)


def load_image(
    source: Path | str | EmbeddedImage | np.ndarray | Image.Image, min_side: int | None = None
) -> Image.Image:
    """An upright RGB image with 8 bits a channel, and white behind whatever was transparent.

    Args:
        source: A file or its bytes, a PIL image, or an array of height x width (x 1, 3 or 4 channels).
        min_side: Lets a large JPEG decode at a reduced size, with no side shorter than this.
    """
    if isinstance(source, np.ndarray):
        return _to_rgb(_from_array(source))
    if isinstance(source, Image.Image):
        MAX_IMAGE_PIXELS.check(source.width * source.height, "An image")
        return _to_rgb(ImageOps.exif_transpose(source))
    if not isinstance(source, str | os.PathLike | EmbeddedImage):
        raise InputError(f"An image must be a path, a PIL image or an array, not {type(source).__name__}.")
    try:
        file = io.BytesIO(source.content) if isinstance(source, EmbeddedImage) else Path(source).open("rb")  # noqa: SIM115
        with file, _open(file) as image:
            MAX_IMAGE_PIXELS.check(image.width * image.height, source)
            if min_side is not None:
                image.draft(None, (min_side, min_side))
            _decode(image)
            return _to_rgb(_upright(image))
    except InputError:
        raise
    except FileNotFoundError:
        raise InputError(f"{source} does not exist.") from None
    except UnidentifiedImageError:
        raise InputError(f"{source} is not a readable image (such as JPEG, PNG, WebP or TIFF).") from None
    except _DECODING_ERRORS as error:
        raise InputError(f"{source} cannot be read: {getattr(error, 'strerror', None) or error}.") from None


def load_squares(sources: Sequence[Any], size: int, resample: Image.Resampling) -> np.ndarray:
    """N x size x size x 3: images as a model sees them, resized to squares without keeping their shape."""

    def load(source: Any) -> np.ndarray:
        return np.asarray(load_for_size(source, size).resize((size, size), resample))

    # One PIL image may be given twice, and two threads cannot read its file at once.
    is_serial = len(sources) < 2 or any(isinstance(source, Image.Image) for source in sources)
    pixels = list(map(load, sources)) if is_serial else _on_all_cores(load, sources)
    return np.array(pixels, dtype=np.uint8).reshape(-1, size, size, 3)


def _on_all_cores(function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    """Threads will do, as Pillow decodes and resizes without the interpreter's lock."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    with ThreadPoolExecutor(cores) as pool:
        return list(pool.map(function, items))


def load_for_size(source: Any, size: int) -> Image.Image:
    # Twice the size needed, so that a JPEG decoded at reduced size looks like one resized in full.
    return load_image(source, min_side=2 * size)


def _open(file: BinaryIO) -> Image.Image:
    """`Image.open` without Pillow's limit on pixels, which phone cameras exceed and a user cannot raise.

    That limit belongs to the whole process, so it is passed by rather than changed.
    """
    Image.init()
    start = file.read(16)
    for read_header, accepts in (Image.OPEN[name] for name in _FORMATS if name in Image.OPEN):
        # A string says why this build of Pillow lacks the format.
        if accepts and (answer := accepts(start)) and not isinstance(answer, str):
            file.seek(0)
            return read_header(file, "")
    raise UnidentifiedImageError


def _decode(image: Image.Image) -> None:
    if image.format != "TIFF":
        image.load()
        return
    # TIFF checks Pillow's limit again as it decodes, so a larger one has it raised for that long.
    with _PILLOW_LIMIT_LOCK:
        limit, pixels = Image.MAX_IMAGE_PIXELS, image.width * image.height
        if limit is not None and pixels > limit:
            Image.MAX_IMAGE_PIXELS = pixels
            try:
                image.load()
            finally:
                Image.MAX_IMAGE_PIXELS = limit
    image.load()


def check_images(paths: Iterable[Path | str | EmbeddedImage], fix: str = _FIX_THE_ROWS) -> None:
    """Decode every file, and name those that are missing or broken in one `InputError`."""
    distinct = list(dict.fromkeys(paths))
    problems = list(filter(None, _on_all_cores(_problem_with, distinct)))
    if not problems:
        return
    lines = problems[:_SHOWN_PROBLEMS]
    if len(problems) > len(lines):
        lines.append(f"... and {len(problems) - len(lines):,} more")
    raise InputError(
        f"{len(problems):,} of {len(distinct):,} images cannot be used:\n  " + "\n  ".join(lines) + f"\n{fix}"
    )


def _problem_with(path: Path | str | EmbeddedImage) -> str | None:
    try:
        # Only decoding finds a truncated file; the smallest size makes it quick.
        load_image(path, min_side=1)
    except InputError as error:
        return str(error)
    return None


def _upright(image: Image.Image) -> Image.Image:
    try:
        return ImageOps.exif_transpose(image)
    except _DECODING_ERRORS:
        # Viewers show a picture with damaged EXIF data as it is stored.
        return image.copy()


def _from_array(pixels: np.ndarray) -> Image.Image:
    if pixels.ndim == 3 and pixels.shape[2] == 1:
        pixels = pixels[:, :, 0]
    if not pixels.size or not (pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[2] in (3, 4))):
        raise InputError(
            f"An image array must be height x width, or height x width x 1, 3 or 4, not {pixels.shape}."
        )
    MAX_IMAGE_PIXELS.check(pixels.shape[0] * pixels.shape[1], "An image array")
    if pixels.dtype == np.uint8:
        return Image.fromarray(pixels)
    white = 65535 if pixels.dtype == np.uint16 else 255 if pixels.dtype.kind in "iu" else 1
    if pixels.dtype.kind not in "iufb" or not (pixels.min() >= 0 and pixels.max() <= white):
        raise InputError(f"An image array of {pixels.dtype} must hold numbers from 0 to {white}.")
    return _to_8_bits(pixels, _white_of(pixels) if pixels.dtype == np.uint16 else white)


def _white_of(pixels: np.ndarray) -> float:
    """The least usual white that holds the picture; or its own maximum, if it would stay nearly black."""
    brightest = float(pixels.max())
    white = next((white for white in _WHITES if brightest <= white), brightest)
    return brightest if 1 < brightest < white / 5 else white


def _to_8_bits(pixels: np.ndarray, white: float) -> Image.Image:
    return Image.fromarray(np.rint(np.clip(pixels / white, 0, 1) * 255).astype(np.uint8))


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        # Pillow's own conversion clips at 255, which turns a deep image white.
        pixels = np.nan_to_num(np.asarray(image, dtype=np.float32))
        image = _to_8_bits(pixels, _white_of(pixels))
    elif image.mode == "CMYK" and image.info.get("icc_profile"):
        image = _apply_profile(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _apply_profile(image: Image.Image) -> Image.Image:
    from PIL import ImageCms

    try:
        profile = io.BytesIO(image.info["icc_profile"])
        srgb = ImageCms.createProfile("sRGB")
        return ImageCms.profileToProfile(image, profile, srgb, outputMode="RGB") or image
    except (ImageCms.PyCMSError, OSError):
        return image
