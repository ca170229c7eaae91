"""What the names of a user's files say, and listing folders without their clutter."""

import os
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from estimator_cls.data.index import split_named
from estimator_cls.errors import InputError

__all__ = [
    "DEEPEST",
    "IMAGE_SUFFIXES",
    "children",
    "is_clutter",
    "is_columnar_name",
    "is_document",
    "is_image_name",
    "is_meant_as_table",
    "is_project_folder",
    "is_records_name",
    "is_store",
    "is_table_name",
    "only_store",
    "split_in_name",
    "splits_of_files",
    "walk",
    "without_split_words",
    "words",
]

# The most levels of folders below a class, or in an archive.
DEEPEST = 100
_CLUTTER = {"thumbs.db", "ehthumbs.db", "desktop.ini", "__macosx", "@eadir", "icon\r", "lost+found"}
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".gif", ".bmp", ".webp"),
    *(".tif", ".tiff", ".avif", ".heic", ".heif", ".ppm", ".pgm", ".pbm", ".jp2", ".qoi"),
)
_TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".xlsx")
_DOCUMENT_SUFFIXES = (
    *_TABLE_SUFFIXES,
    *(".txt", ".json", ".xml", ".yaml", ".yml", ".md", ".xls", ".ods", ".pdf", ".mat", ".names"),
    *(".lst", ".manifest", ".py", ".ipynb", "readme", "license", ".cache"),
)
_NO_LABELS = re.compile(r"licen[cs]e|readme|credits|submission|predictions", re.IGNORECASE)
_RECORDS = re.compile(
    r"(\.(tfrecords?|tfrec|records?)(-\d+-of-\d+)?|-\d+-of-\d+)(\.(gz|gzip|zlib))?$", re.IGNORECASE
)
_STORE = re.compile(
    r"((all|raw|jpeg) ?)?(images?|imgs?|photos?|pictures|pics|data|dataset|files|media|jpg|png)"
    r"( ?part)? ?\d*"
)
# With a number, these name a portion of the data and not a class.
_PORTIONS = {
    *("part", "batch", "day", "week", "fold", "shard", "chunk", "disk", "run", "session", "set"),
    *("subset", "upload", "export", "patient", "subject", "scan", "video", "folder", "train"),
}
_DATE = re.compile(r"(19|20)\d\d[-_.]?[01]\d([-_.]?[0-3]\d)?")
_PROJECT_FOLDER = re.compile(
    r"images|imgs?|data|datasets?|docs?|src|assets|examples|samples|figures|figs|results|outputs?"
    r"|static|thumbnails|thumbs|previews?|runs|logs|tmp|backup|augmented|processed|meta",
    re.IGNORECASE,
)


def is_image_name(name: str) -> bool:
    """Tell whether a file name ends in an image suffix.

    This is only a hint for finding the layout. Whether a file is an image is up to its content.
    """
    return name.lower().endswith(IMAGE_SUFFIXES)


def is_document(name: str) -> bool:
    """Tell whether a file's name says that it is text, a table or the like."""
    return name.lower().endswith(_DOCUMENT_SUFFIXES)


def is_meant_as_table(name: str) -> bool:
    """Tell whether a file is of a kind, such as CSV, that holds nothing but tables."""
    return name.lower().endswith(_TABLE_SUFFIXES)


def is_table_name(name: str) -> bool:
    """Tell whether a file may be a table of labels, going by its name."""
    suffixes = (*_TABLE_SUFFIXES, ".txt", ".lst", ".json", ".xml", ".manifest")
    return name.lower().endswith(suffixes) and not _NO_LABELS.search(name)


def is_records_name(name: str) -> bool:
    """Tell whether a file is named like TFRecords, as `a.tfrecord` or `a-0-of-8` is."""
    return bool(_RECORDS.search(name))


def is_columnar_name(name: str) -> bool:
    """Tell whether a file is named like Parquet or Arrow."""
    return name.lower().endswith((".parquet", ".arrow", ".feather"))


def is_store(name: str) -> bool:
    """Tell whether a folder's name, such as `images` or `img_part_2`, only says it holds images."""
    return bool(_STORE.fullmatch(re.sub(r"[\W_]+", " ", name.lower())))


def is_project_folder(name: str) -> bool:
    """Tell whether a folder is called as those of a project or a download are, such as `docs`."""
    return bool(_PROJECT_FOLDER.fullmatch(name))


def only_store(names: Collection[str]) -> bool:
    """Tell whether some folders' names, such as `part1` and `part2`, only divide the data."""

    def is_portion(name: str) -> bool:
        return is_store(name) or not _PORTIONS.isdisjoint(words(name))

    are_alike = len({re.sub(r"[\W\d_]+", "", name.lower()) for name in names}) == 1
    are_numbered = all(re.search(r"\d", name) for name in names)
    return (
        (are_alike and are_numbered and all(map(is_portion, names)))
        or all(is_project_folder(re.sub(r"[\W\d_]+$", "", name)) for name in names)
        or all(map(_DATE.fullmatch, names))
    )


def words(name: str) -> list[str]:
    """Split a name into its words of letters, in lower case."""
    return re.findall(r"[a-z]+", name.lower())


def is_clutter(name: str) -> bool:
    """Tell whether a name is a tool's own, such as .DS_Store or .git, but not a class like .22."""
    hidden = name.startswith("._") or (
        name.startswith(".") and name[1:2].isalpha() and not is_image_name(name)
    )
    return hidden or name.startswith("~$") or name.lower() in _CLUTTER


def children(folder: str | Path) -> tuple[list[str], list[str]]:
    """List the names of a folder's subfolders and of its other entries, sorted, without clutter."""
    folders: list[str] = []
    files: list[str] = []
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                if not is_clutter(entry.name):
                    # Unlike `entry.is_dir`, this does not raise on a symlink to itself.
                    is_folder = os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()
                    (folders if is_folder else files).append(entry.name)
    except OSError as error:
        raise InputError(
            f"Cannot list {folder}: {error.strerror}. Correct its permissions, or move it away."
        ) from error
    return sorted(folders), sorted(files)


def walk(
    folder: str | Path,
    above: frozenset[str] = frozenset(),
    depth: int = 0,
    *,
    skips_locked: bool = False,
) -> Iterator[str]:
    """Yield every file below `folder` as a relative path, and each empty folder with a slash.

    A symlink to a folder that holds `folder` is a loop, and is not followed.
    """
    real = os.path.realpath(folder)
    if real in above or (skips_locked and not os.access(folder, os.R_OK | os.X_OK)):
        return
    if depth > DEEPEST:
        raise InputError(f"{folder} lies more than {DEEPEST} levels deep. Move its images up.")
    above = above | {real, *map(str, Path(real).parents)}
    folders, files = children(folder)
    yield from files if files or folders or not depth else [""]
    for name in folders:
        for below in walk(os.path.join(folder, name), above, depth + 1, skips_locked=skips_locked):
            yield f"{name}/{below}"


def _split_word(word: str) -> str | None:
    return split_named(word.removesuffix("list"))


def split_in_name(name: str) -> str | None:
    """Find the split in a name such as `val_000.tfrec`. The last word that is one counts."""
    splits = [split for split in map(_split_word, words(name)) if split]
    return splits[-1] if splits else None


def without_split_words(name: str) -> str:
    """Drop the split from a name, so that `train_v2.csv` and `test_v2.csv` become the same."""
    return re.sub(
        "[a-z]+",
        lambda word: "" if _split_word(word[0]) or word[0] == "trainval" else word[0],
        name.lower(),
    )


def splits_of_files(files: Sequence[Path], root: Path) -> dict[Path, str | None]:
    """Find each shard's split, in its folder's name or else in its own.

    One that names no split is for training, unless another is: then its split is None.
    """
    splits = {}
    for file in files:
        folders = reversed(file.relative_to(root).parts[:-1])
        splits[file] = next(filter(None, map(split_named, folders)), split_in_name(file.name))
    rest = None if "train" in splits.values() else "train"
    return {file: split or rest for file, split in splits.items()}
