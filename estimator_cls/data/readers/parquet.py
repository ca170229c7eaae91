"""The reader for Parquet and Arrow files, as the Hugging Face hub and `datasets` store them."""

import contextlib
import functools
import json
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from estimator_cls.config.data import DataConfig
from estimator_cls.data.index import Skipped, Source
from estimator_cls.data.layout import some
from estimator_cls.data.listing import IN_NO_SPLIT, Listing, printable
from estimator_cls.data.memo import build_once, stamp_of
from estimator_cls.data.readers.columns import find_columns
from estimator_cls.data.readers.files import splits_of_files
from estimator_cls.data.readers.locating import Located
from estimator_cls.data.readers.manifest import list_table
from estimator_cls.data.readers.structured import table_of
from estimator_cls.data.readers.table import Table
from estimator_cls.data.sources import digest_of, read_head
from estimator_cls.errors import InputError, counted, one_line
from estimator_cls.support import cache
from estimator_cls.support.outputs import reading_files

if TYPE_CHECKING:
    import pyarrow

__all__ = ["holds_images", "parse_columnar", "read_columnar"]

_log = logging.getLogger(__name__)
_FORMAT_VERSION = 1
_ROWS_AT_ONCE = 64
_BUFFER_BYTES = 2**20


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[tuple["pyarrow.Schema", Iterator["pyarrow.RecordBatch"]]]:
    """Yield a file's schema, and its rows a few at a time."""
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        remedy = "pip install 'estimator-cls[parquet]'"
        raise InputError(f"{path} needs the parquet extra: {remedy}") from None
    try:
        with path.open("rb") as file:
            if read_head(path, 6) == b"ARROW1":  # Feather, which is Arrow with an index.
                feather = pyarrow.ipc.open_file(file)
                yield feather.schema, map(feather.get_batch, range(feather.num_record_batches))
            elif path.suffix.lower() != ".parquet":
                stream = pyarrow.ipc.open_stream(file)
                yield stream.schema, iter(stream)
            else:
                rows = pyarrow.parquet.ParquetFile(
                    file, buffer_size=_BUFFER_BYTES, pre_buffer=False
                )
                yield rows.schema_arrow, rows.iter_batches(_ROWS_AT_ONCE)
    except (pyarrow.ArrowException, OSError) as error:
        if getattr(error, "errno", None):  # The disk's fault, not the file's.
            raise
        raise InputError(
            f"{path} is truncated or damaged ({one_line(error, 100)}). Download it again; in a "
            "Git clone, with `git lfs pull`."
        ) from error


def _binary_columns(schema: "pyarrow.Schema") -> list[str]:
    return [field.name for field in schema if "binary" in str(field.type)]


def holds_images(path: Path) -> bool:
    """Tell whether a file has the images themselves, and not just their paths."""
    with _opened(path) as (schema, batches):
        names = _binary_columns(schema)
        if not names:
            return False
        first = next(batches, None)
        return not first or any(_bytes_of(cell) for cell in first.column(names[0]).to_pylist())


def _bytes_of(cell: object) -> bytes:
    content = cell.get("bytes") if isinstance(cell, dict) else cell
    return content if isinstance(content, bytes) else b""


def _class_names(schema: "pyarrow.Schema") -> dict[str, list[str]]:
    """Read the names of the numbers in each column of classes, from the hub's metadata."""
    found = {}
    with contextlib.suppress(AttributeError, LookupError, TypeError, ValueError):
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        for column, feature in features.items():
            inner = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
            if isinstance(inner, dict) and inner.get("_type") == "ClassLabel":
                found[column] = [str(name) for name in inner["names"]]
    return found


def _with_names(row: dict[str, Any], names: dict[str, list[str]], path: Path) -> dict[str, Any]:
    """Replace a row's class numbers by lists of names. A name in a list is never split up."""
    for column, class_names in names.items():
        cell: Any = row.get(column)
        numbers = [n for n in (cell if isinstance(cell, list) else [cell]) if n not in (None, -1)]
        if not all(
            isinstance(number, int) and 0 <= number < len(class_names) for number in numbers
        ):
            raise InputError(
                f"{path}: {column!r} is {row[column]}, and its metadata names {len(class_names)} "
                "classes. Write the file again with all their names."
            )
        row[column] = [class_names[number] for number in numbers]
    return row


def parse_columnar(path: Path) -> Table:
    """Read a file that names its images as a table."""
    with _opened(path) as (schema, batches):
        names = _class_names(schema)
        rows = [_with_names(row, names, path) for batch in batches for row in batch.to_pylist()]
    return table_of(str(path), list(enumerate(rows, 1)))


def _unpack(path: Path, config: DataConfig, folder: Path) -> None:
    """Write the images end to end, where they can be read in any order, and the rest as JSON."""
    _log.info("Unpacking %s into the cache.", path.name)
    folder.mkdir()
    with _opened(path) as (schema, batches), (folder / "images").open("wb") as images:
        binary, names = _binary_columns(schema), _class_names(schema)
        column = config.manifest.path_column or (binary[0] if len(binary) == 1 else "image")
        if column not in binary:
            raise InputError(
                f"{path} has images in {some(binary)}. Choose one with --set "
                "data.manifest.path_column=NAME."
            )
        rows, places = [], []
        for row in (row for batch in batches for row in batch.to_pylist()):
            places.append((images.tell(), images.write(_bytes_of(row[column]))))
            rows.append(_with_names(row | dict.fromkeys(binary, ""), names, path))
    index = {"column": column, "rows": rows, "places": places, "names": names}
    (folder / "rows.json").write_text(json.dumps(index, default=str))


def _read_file(
    path: Path, name: str, split: str | None, config: DataConfig, cache_dir: Path | None
) -> Listing:
    if split is None:
        return Listing(skipped=[Skipped(name, IN_NO_SPLIT, bad=False)])
    key = ascii((_FORMAT_VERSION, str(path.resolve()), stamp_of(path), config.manifest.path_column))
    folder = cache.entry(cache_dir, "columnar", digest_of(key.encode()))
    build_once(cache_dir, folder, functools.partial(_unpack, path, config))
    index = json.loads((folder / "rows.json").read_text())
    column, names = index["column"], index["names"]
    if not index["rows"]:
        return Listing()
    rows = [row | {column: f"{name}#{at}"} for at, row in enumerate(index["rows"])]
    sources = {
        row[column]: Source(str(folder / "images"), *place)
        for row, place in zip(rows, index["places"], strict=True)
    }
    table = table_of(str(path), list(enumerate(rows, 1)))
    settings = config.manifest.with_fallbacks(path_column=column)
    if len(names) == 1 and not settings.class_columns:
        settings = settings.with_fallbacks(label_column=next(iter(names)))
    columns = find_columns(table, settings, sources.__contains__)
    table.class_names = [] if columns.label is None else names.get(table.header[columns.label], [])
    return list_table(
        table,
        columns,
        config,
        lambda ids, _: [Located(image_id, sources[image_id]) for image_id in ids],
        split,
    )


def read_columnar(
    files: Sequence[Path], root: Path, config: DataConfig, cache_dir: Path | None
) -> Listing:
    """List the images in `files`, which lie below `root`."""
    reading_files("the data", files)
    parts = [
        _read_file(file, printable(file.relative_to(root).as_posix()), split, config, cache_dir)
        for file, split in splits_of_files(files, root).items()
    ]
    listing = Listing.joined(parts)
    kind = files[0].suffix[1:].capitalize()
    listing.layout.reasons = [f"{counted(len(files), f'{kind} file')}, with the images inside."]
    return listing
