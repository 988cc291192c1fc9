"""One picture, from a file or an array, as 8-bit channels of the size that the network takes."""

from __future__ import annotations

import warnings
import zipfile
import zlib

import numpy as np
from PIL import Image, ImageOps

from btdsec.attacks.data.folders import File
from btdsec.attacks.data.settings import DataSettings
from btdsec.tracer.errors import InputError

# Pillow knows more formats, but hands some of them to other programs.
FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
SUFFIXES = {".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm", ".pbm"}
UNREADABLE = (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError, zipfile.BadZipFile, zlib.error)
ImageShape = tuple[int, int, int]


def read_image(path: File, shape: ImageShape, settings: DataSettings) -> np.ndarray:
    with warnings.catch_warnings(action="ignore"), path.open("rb") as stream:
        image = ImageOps.exif_transpose(Image.open(stream, formats=FORMATS))
    if image.mode.startswith("I"):  # Pillow's own conversion of 16-bit grey clips at 255
        image = Image.fromarray(np.rint(np.asarray(image).clip(0, 65535) / 257).astype(np.uint8))
    elif image.mode == "F":
        values = np.asarray(image)
        image = Image.fromarray(np.rint(values.clip(0, 255) * (255 if values.max() <= 1 else 1)).astype(np.uint8))
    return fitted(image, shape, settings)


def fitted(image: Image.Image, shape: ImageShape, settings: DataSettings) -> np.ndarray:
    channels, height, width = shape
    if channels not in (1, 3):
        raise InputError(f"The network takes {channels} channels. Give data.path an array of shape [N,{channels},...].")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("L" if channels == 1 else "RGB")
    if settings.resize:
        if settings.resize < max(height, width):
            raise InputError(f"data.resize={settings.resize} leaves no room to crop {height}x{width}. Raise it.")
        image = ImageOps.fit(image, (settings.resize, settings.resize), Image.Resampling.BILINEAR)
        top, left = (settings.resize - height) // 2, (settings.resize - width) // 2
        image = image.crop((left, top, left + width, top + height))
    elif settings.fit != "stretch":
        image = ImageOps.fit(image, (width, height), Image.Resampling.BILINEAR)
    else:
        image = image.resize((width, height), Image.Resampling.BILINEAR)
    return np.asarray(image).reshape(height, width, channels).transpose(2, 0, 1)


def as_picture(image: np.ndarray) -> Image.Image:
    """Channels that are neither grey nor RGB are stacked one below another."""
    return Image.fromarray(image.transpose(1, 2, 0) if len(image) == 3 else image.reshape(-1, image.shape[2]))
