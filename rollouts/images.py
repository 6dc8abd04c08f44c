"""Image decoding and encoding, which gives every engine and the learner identical pixels."""

import base64
import io

from PIL import Image, ImageFile, ImageOps

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")  # Pillow decodes some other formats by running a program


def open_image(file: bytes) -> ImageFile.ImageFile:
    """Open the content of an image file. Only the header is read."""
    return Image.open(io.BytesIO(file), formats=FORMATS)


def decode_image(file: bytes) -> Image.Image:
    """Decode to RGB as a viewer does: apply the EXIF orientation, and composite transparent pixels on white."""
    image = ImageOps.exif_transpose(open_image(file)).convert("RGBA")
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")


def encode_png(image: Image.Image) -> bytes:
    """Return the content of a PNG file of `image`."""
    image.save(buffer := io.BytesIO(), "PNG", compress_level=3)
    return buffer.getvalue()


def encode_data_url(file: bytes) -> str:
    """Return the content of an image file as a data: URL."""
    return f"data:{open_image(file).get_format_mimetype()};base64,{base64.b64encode(file).decode()}"


def encode_normalized_data_url(file: bytes) -> str:
    """Return a data: URL of the decoded pixels, since a server may treat orientation and transparency differently."""
    return encode_data_url(encode_png(decode_image(file)))
