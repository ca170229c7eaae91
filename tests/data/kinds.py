"""One generated file of every image kind, and the pixels that it should give."""

import io
import struct
import zlib

import numpy as np
from PIL import Image, ImageOps

HEIGHT, WIDTH = 22, 30


def picture(seed=0, height=HEIGHT, width=WIDTH):
    """Smooth, so that lossy formats keep it, and unlike any of its mirror images."""
    corners = np.random.default_rng(seed).integers(0, 256, (3, 3, 3), dtype=np.uint8)
    return Image.fromarray(corners).resize((width, height), Image.Resampling.BICUBIC)


def encode(image, format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def exif(orientation, order="<", kind=3):
    value = struct.pack(order + ("H2x" if kind == 3 else "I"), orientation)
    entries = struct.pack(order + "HHI4s", 0x010F, 2, 4, b"abc\0")
    entries += struct.pack(order + "HHI", 0x0112, kind, 1) + value
    start = b"II*\0" if order == "<" else b"MM\0*"
    return b"Exif\0\0" + start + struct.pack(order + "IH", 8, 2) + entries + bytes(4)


def with_segment(jpeg, marker, content):
    return jpeg[:2] + struct.pack(">BBH", 0xFF, marker, len(content) + 2) + content + jpeg[2:]


def png_chunk(kind, content):
    body = kind + content
    return struct.pack(">I", len(content)) + body + struct.pack(">I", zlib.crc32(body))


def handmade_png(values, color_type, interlaced=False):
    """Pillow writes neither interlaced nor 16-bit colour PNG."""
    adam7 = [(0, 0, 8, 8), (4, 0, 8, 8), (0, 4, 4, 8), (2, 0, 4, 4), (0, 2, 2, 4), (1, 0, 2, 2)]
    passes = [*adam7, (0, 1, 1, 2)] if interlaced else [(0, 0, 1, 1)]
    stored = values.astype(values.dtype.newbyteorder(">"))
    rows = b"".join(
        b"\0" + row.tobytes() for x, y, dx, dy in passes for row in stored[y::dy, x::dx]
    )
    height, width = values.shape[:2]
    header = struct.pack(
        ">IIBBBBB", width, height, 8 * values.itemsize, color_type, 0, 0, interlaced
    )
    chunks = [(b"IHDR", header), (b"IDAT", zlib.compress(rows)), (b"IEND", b"")]
    return b"\x89PNG\r\n\x1a\n" + b"".join(png_chunk(*chunk) for chunk in chunks)


def masked_bmp(rgba):
    """Top-down, with an alpha mask, as image editors write it."""
    masks = struct.pack("<4I", 0xFF0000, 0xFF00, 0xFF, 0xFF000000)
    header = struct.pack("<IiiHHI20x", 108, rgba.width, -rgba.height, 1, 32, 3) + masks + bytes(52)
    pixels = rgba.tobytes("raw", "BGRA")
    return b"BM" + struct.pack("<I4xI", 122 + len(pixels), 122) + header + pixels


def pillow_pixels(raw):
    """Pillow's upright pixels, on white."""
    with Image.open(io.BytesIO(raw)) as opened:
        image = ImageOps.exif_transpose(opened)
    if image.mode.startswith("I;16"):
        image = Image.fromarray((np.asarray(image) // 256).astype(np.uint8))
    values = np.asarray(image.convert("RGBA"), np.float64)
    alpha = values[..., 3:] / 255
    return values[..., :3] * alpha + 255 * (1 - alpha)


def graph_kinds():
    rgb = picture()
    rgba = rgb.copy()
    rgba.putalpha(picture(1).convert("L"))
    palette = rgb.quantize(12)
    deep = np.asarray(rgba).astype(np.uint16) * 257
    drawing = Image.new("RGBA", rgb.size)
    drawing.paste((0, 0, 0, 255), (3, 3, 12, 9))
    frames = {"save_all": True, "append_images": [picture(2)]}
    jpeg, small_png = encode(rgb, "JPEG"), encode(palette)
    turned = with_segment(jpeg, 0xE1, exif(6))
    inset = bytearray(encode(palette, "GIF", transparency=3))
    inset[6:10] = struct.pack("<HH", WIDTH + 5, HEIGHT + 4)
    corner = inset.index(struct.pack("<B4H", 0x2C, 0, 0, WIDTH, HEIGHT)) + 1
    inset[corner : corner + 4] = struct.pack("<HH", 2, 3)
    kinds = {
        "jpeg": jpeg,
        "jpeg grey": encode(rgb.convert("L"), "JPEG"),
        "jpeg cmyk": encode(rgb.convert("CMYK"), "JPEG"),
        "jpeg progressive": encode(rgb, "JPEG", progressive=True),
        "jpeg with trailing bytes": jpeg + b"more",
        "jpeg exif after a long segment": with_segment(turned, 0xE2, bytes(65000)),
        "jpeg exif as a long": with_segment(jpeg, 0xE1, exif(8, ">", kind=4)),
        "jpeg exif only in a thumbnail": with_segment(jpeg, 0xED, turned),
        "jpeg exif out of range": with_segment(jpeg, 0xE1, exif(9)),
        "png": encode(rgb),
        "png 1-bit": encode(rgb.convert("1")),
        "png 1-bit clear": encode(rgb.convert("1"), transparency=255),
        "png grey": encode(rgb.convert("L")),
        "png grey alpha": encode(rgba.convert("LA")),
        "png 4-bit palette": small_png,
        "png 4-bit that mentions tRNS": small_png[:33]
        + png_chunk(b"tEXt", b"a\0tRNS")
        + small_png[33:],
        "png 8-bit palette": encode(rgb.quantize(200)),
        "png palette clear": encode(palette, transparency=2),
        "png clear colour": encode(rgb, transparency=rgb.getpixel((4, 4))),
        "png alpha": encode(rgba),
        "png black drawing": encode(drawing),
        "png interlaced": handmade_png(np.asarray(rgb), 2, interlaced=True),
        "png 16-bit grey": handmade_png(deep[..., 0], 0),
        "png 16-bit colour": handmade_png(deep[..., :3], 2),
        "png 16-bit alpha": handmade_png(deep, 6),
        "png animated": encode(rgb, **frames),
        "png exif": encode(rgb, exif=exif(5)),
        "gif": encode(palette, "GIF", interlace=False),
        "gif interlaced": encode(rgb, "GIF", interlace=True, comment=b"," * 300),
        "gif own palette": encode(palette, "GIF", include_color_table=True),
        "gif animated": encode(rgb, "GIF", loop=0, **frames),
        "gif clear": encode(palette, "GIF", transparency=3),
        "gif inset frame": bytes(inset),
        "bmp": encode(rgb, "BMP"),
        "bmp with trailing bytes": encode(rgb, "BMP") + bytes(2),
        "bmp grey": encode(rgb.convert("L"), "BMP"),
        "bmp palette": encode(palette, "BMP"),
        "bmp 32-bit": encode(rgba, "BMP"),
        "bmp alpha": masked_bmp(rgba),
        "webp": encode(rgb, "WEBP"),
        "webp lossless": encode(rgb, "WEBP", lossless=True),
        "webp alpha": encode(rgba, "WEBP"),
        "webp animated": encode(rgb, "WEBP", lossless=True, **frames),
        "webp animated alpha": encode(rgba, "WEBP", **frames),
        "webp animated inset": encode(drawing, "WEBP", lossless=True, **frames),
        "webp exif": encode(rgb, "WEBP", exif=exif(7, ">")),
    }
    for name, order in (("intel", "<"), ("motorola", ">")):
        for turn in range(1, 9):
            kinds[f"jpeg exif {turn} {name}"] = with_segment(jpeg, 0xE1, exif(turn, order))
    return kinds


def converted_kinds():
    import pillow_heif

    pillow_heif.register_heif_opener()
    rgb = picture()
    return {
        "tiff": encode(rgb, "TIFF", compression="tiff_lzw"),
        "tiff turned": encode(rgb, "TIFF", tiffinfo={0x0112: 6}, compression="tiff_lzw"),
        "tiff 16-bit": encode(Image.fromarray(np.asarray(rgb)[..., 0] * np.uint16(257)), "TIFF"),
        "avif": encode(rgb, "AVIF"),
        "bmp 1-bit": encode(rgb.convert("1"), "BMP"),
        "heic": encode(rgb, "HEIF"),
    }


GRAPH_KINDS = graph_kinds()
CONVERTED_KINDS = converted_kinds()
ALL_KINDS = {**GRAPH_KINDS, **CONVERTED_KINDS}
