"""Previews of original images beside their augmented forms, as PNG, HTML or in TensorBoard."""

import contextlib
import importlib.util
import math
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

from estimator_cls.config.data import DataConfig
from estimator_cls.data.convert import encode_png
from estimator_cls.data.images.pictures import data_url, picture_of
from estimator_cls.data.images.spec import ImageSpec
from estimator_cls.data.index import DataIndex
from estimator_cls.data.sampling import Order
from estimator_cls.support import atomic

__all__ = ["Pair", "preview_pairs", "write_sheet", "write_tensorboard_pairs"]

_TILE = 192
_GAP = 12
_FONT_SIZE = 13
_CAPTION = 40
_PAIRS_PER_ROW = 4
_BACKGROUND = "#eeeeee"


@dataclass(frozen=True)
class Pair:
    """One original image, and the augmented image that training makes of it."""

    id: str
    label: str
    """The classes in the training target, with their shares if it is a mixture."""
    original: Image.Image
    augmented: Image.Image


def preview_pairs(
    index: DataIndex, spec: ImageSpec, config: DataConfig, batch_size: int, seed: int, count: int
) -> list[Pair]:
    """Pair the first `count` images that `train_dataset` gives with their originals."""
    from estimator_cls.data.images.failures import naming_bad_images
    from estimator_cls.data.inputs import train_dataset

    examples, steps = index.splits["train"], math.ceil(count / batch_size)
    options: dict[str, Any] = {"num_classes": len(index.class_names), "config": config}
    options |= {"batch_size": batch_size, "seed": seed}
    order = Order(examples, **options)
    dataset = train_dataset(examples, spec=spec, stop_step=steps, **options)
    with naming_bad_images(examples, spec):
        batches = list(dataset.as_numpy_iterator())
    images = np.concatenate([features["image"] for features, _ in batches])[:count]
    targets = np.concatenate([labels["targets"] for _, labels in batches])
    return [
        Pair(
            examples[at].id,
            _label(target, index.class_names),
            picture_of(examples[at], 2 * _TILE),
            Image.fromarray(np.rint(image).astype(np.uint8)),
        )
        for at, image, target in zip(order.batches(0, steps).flat, images, targets, strict=False)
    ]


def _label(target: np.ndarray, class_names: Sequence[str]) -> str:
    shares = [(share, class_names[at]) for at, share in enumerate(target) if share >= 0.005]
    parts = [
        name if share > 0.995 else f"{name} {share:.0%}"
        for share, name in sorted(shares, key=lambda pair: -pair[0])
    ]
    return ", ".join(parts) or "(no class)"


def _tile(image: Image.Image) -> Image.Image:
    """Fit an image to a tile. A tiny one is not smoothed, to show the pixels the model gets."""
    tiny = 2 * max(image.size) <= _TILE
    scale = _TILE / max(image.size)
    size = (max(round(image.width * scale), 1), max(round(image.height * scale), 1))
    resized = image.resize(size, Image.Resampling.NEAREST if tiny else Image.Resampling.BICUBIC)
    return ImageOps.pad(resized, (_TILE, _TILE), color=_BACKGROUND)


def _font() -> ImageFont.FreeTypeFont:
    """Load matplotlib's font, since Pillow's own has only Latin letters.

    It is found by its path, because importing matplotlib would be slow.
    """
    spec = importlib.util.find_spec("matplotlib")
    assert spec and spec.origin, "matplotlib is a dependency"
    path = Path(spec.origin).parent / "mpl-data/fonts/ttf/DejaVuSans.ttf"
    return ImageFont.truetype(path, _FONT_SIZE)


def _lacking(text: str, font: ImageFont.FreeTypeFont) -> set[str]:
    """Find the characters that a font draws as it draws one that does not exist."""
    box = bytes(font.getmask("\U0010ffff"))
    return {letter for letter in set(text) if bytes(font.getmask(letter)) == box}


def _legible(text: str, font: ImageFont.FreeTypeFont) -> tuple[str, ImageFont.FreeTypeFont]:
    """Find an installed font that has all of the text's letters, or else write some as escapes."""
    text = " ".join(text.split())
    missing = _lacking(text, font)
    if missing:
        pattern = ":charset=" + " ".join(f"{ord(letter):x}" for letter in set(text))
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            file = subprocess.check_output(["fc-match", "--format=%{file}", pattern], text=True)
            other = ImageFont.truetype(file, _FONT_SIZE)
            if not _lacking(text, other):
                return text, other
    return "".join(ascii(letter)[1:-1] if letter in missing else letter for letter in text), font


def _card(pair: Pair, font: ImageFont.FreeTypeFont) -> Image.Image:
    width = 2 * _TILE + 4
    card = Image.new("RGB", (width, _TILE + _CAPTION), "white")
    card.paste(_tile(pair.original), (0, 0))
    card.paste(_tile(pair.augmented), (width - _TILE, 0))
    label, label_font = _legible(pair.label[:200], font)
    name, name_font = _legible(pair.id[-200:], font)
    while label_font.getlength(label) > width:
        label = label[:-2] + "\u2026"
    while name_font.getlength(name) > width:  # A path's end says more than its start.
        name = "\u2026" + name[2:]
    draw = ImageDraw.Draw(card)
    draw.text((0, _TILE + 3), label, fill="black", font=label_font)
    draw.text((0, _TILE + 20), name, fill="#555555", font=name_font)
    return card


def _png_sheet(pairs: Sequence[Pair]) -> bytes:
    font = _font()
    cards = [_card(pair, font) for pair in pairs]
    across, down = cards[0].width + _GAP, cards[0].height + _GAP
    columns, rows = min(len(cards), _PAIRS_PER_ROW), math.ceil(len(cards) / _PAIRS_PER_ROW)
    top = 2 * _GAP + _FONT_SIZE
    sheet = Image.new("RGB", (_GAP + columns * across, top + rows * down), "white")
    draw = ImageDraw.Draw(sheet)
    for column in range(columns):
        draw.text((_GAP + column * across, _GAP), "original", fill="#555555", font=font)
        draw.text(((column + 1) * across - _TILE, _GAP), "augmented", fill="#555555", font=font)
    for at, card in enumerate(cards):
        sheet.paste(card, (_GAP + at % columns * across, top + at // columns * down))
    return encode_png(sheet)


def _html_sheet(pairs: Sequence[Pair], title: str) -> str:
    import jinja2

    source = resources.files("estimator_cls.data").joinpath("sheet.html").read_text("utf-8")
    template = jinja2.Environment(autoescape=True).from_string(source)
    return template.render(title=title, pairs=pairs, data_url=data_url, tile=_TILE)


def write_sheet(pairs: Sequence[Pair], path: Path, title: str) -> None:
    """Write the pairs as a PNG if `path` ends in .png, else as one self-contained HTML page."""
    if path.suffix.lower() == ".png":
        atomic.write_bytes(path, _png_sheet(pairs))
    else:
        atomic.write_text(path, _html_sheet(pairs, title))


def write_tensorboard_pairs(pairs: Sequence[Pair], logdir: Path) -> None:
    """Write the pairs as images under the tag `inputs`, at step 0."""
    import tensorflow as tf

    font = _font()
    cards = np.stack([np.asarray(_card(pair, font)) for pair in pairs])
    writer = tf.summary.create_file_writer(str(logdir), filename_suffix=".inputs")
    with contextlib.closing(writer), writer.as_default():
        tf.summary.image("inputs/original_and_augmented", cards, step=0, max_outputs=len(cards))
