"""Indexing the records of one TFRecord file, with the result kept in the cache."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from estimator_cls.config.data import RecordsConfig
from estimator_cls.data.memo import Memo, stamp_of
from estimator_cls.data.sources import digest_of
from estimator_cls.data.tfrecord.example import Features, parse_example
from estimator_cls.data.tfrecord.framing import frames, inflate, is_compressed
from estimator_cls.support import atomic, cache
from estimator_cls.support.outputs import reading_files

__all__ = ["Record", "Shard", "read_shard"]

_log = logging.getLogger(__name__)


class Record(NamedTuple):
    """A record's features by role. A record that cannot be used has only its `fault`."""

    fault: str = ""
    id: str = ""
    offset: int = 0
    """The position of the image's bytes in the uncompressed file; 0 if the record has none."""
    length: int = 0
    filename: str = ""
    group: str = ""
    labels: Sequence[int | str] = ()
    texts: Sequence[str] = ()
    box_corners: Sequence[Sequence[float]] = ()
    box_labels: Sequence[int | str] = ()
    box_texts: Sequence[str] = ()
    box_ids: Sequence[str] = ()


@dataclass
class Shard:
    """The index of one TFRecord file's records."""

    path: str
    """The path of the uncompressed file."""
    records: list[Record] = field(default_factory=list)
    keys: list[str] = field(default_factory=list)
    """The features of the first record, for messages."""


def read_shard(path: Path, config: RecordsConfig, cache_dir: Path | None) -> Shard:
    """Index a TFRecord file, or take its index from the cache, decompressing it if need be."""
    reading_files("the data", [path])
    identity = (str(path.absolute()), stamp_of(path))
    memo = Memo(cache_dir, "records", identity, config.model_dump())
    plain = path
    if is_compressed(path):
        # In a folder, because marking an entry as used would make the file look changed.
        plain = cache.entry(cache_dir, "inflated", digest_of(ascii(identity).encode())) / "records"
    known = memo.read() if plain.exists() else None
    if known and known["stamp"] == stamp_of(plain):
        return Shard(str(plain), [Record(*fields) for fields in known["records"]], known["keys"])

    _log.info("Indexing %s.", path.name)
    whole = True
    if plain != path:
        with atomic.replacing(plain, durable=False) as temporary, temporary.open("wb") as file:
            whole = inflate(path, file)
    shard = Shard(str(plain))
    for offset, payload, fault in frames(plain):
        try:
            if fault:
                raise ValueError(fault)
            features = parse_example(payload)
            shard.keys = shard.keys or sorted(features)
            shard.records.append(_record(features, payload, offset, config))
        except ValueError as error:
            shard.records.append(Record(f"damaged record: {error}"))
    if not whole and not (shard.records and shard.records[-1].fault):
        shard.records.append(Record("damaged record: the compressed file is cut off or damaged"))
    memo.write({"records": shard.records, "keys": shard.keys, "stamp": stamp_of(plain)})
    return shard


def _text(value: bytes | float) -> str:
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)


def _label(value: bytes | float) -> int | str:
    if isinstance(value, bytes):
        return _text(value).strip()
    if not float(value).is_integer():
        raise ValueError(f"the label {value:g} is not a whole number")
    return int(value)


def _record(features: Features, payload: bytes, offset: int, config: RecordsConfig) -> Record:
    def values(key: str | None, *usual: str) -> Sequence[bytes | float]:
        return next(
            (features[name] for name in ([key] if key else usual) if features.get(name)), []
        )

    def one(key: str | None, *usual: str) -> str:
        found = values(key, *usual)
        return _text(found[0]) if found else ""

    image = (values(config.image_key, "image/encoded", "image", "image_raw") or [b""])[0]
    if not isinstance(image, bytes):
        raise ValueError("the image is a list of numbers, not bytes")
    edges = [values(config.box_prefix + edge) for edge in ("xmin", "ymin", "xmax", "ymax")]
    if len({len(edge) for edge in edges}) > 1:
        raise ValueError("its lists of box edges differ in length")
    return Record(
        id=one(config.id_key, "image/id", "id"),
        offset=offset + payload.find(image) if image else 0,
        length=len(image),
        filename=one(config.filename_key, "image/filename"),
        group=one("image/group"),
        labels=[_label(value) for value in values(config.label_key, "image/class/label", "label")],
        texts=[_text(value).strip() for value in values(config.text_key, "image/class/text")],
        box_corners=[[float(edge) for edge in box] for box in zip(*edges, strict=True)],
        box_labels=[_label(value) for value in values(config.box_prefix + "label")],
        box_texts=[_text(value).strip() for value in values(config.box_prefix + "text")],
        box_ids=[_text(value) for value in values(config.box_id_key)],
    )
