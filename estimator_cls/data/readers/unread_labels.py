"""The files in a folder that seem to hold its labels or its images, and that no reader reads."""

import contextlib
import itertools
import re
import tarfile

from estimator_cls.data.index import Skipped
from estimator_cls.data.layout import some
from estimator_cls.data.listing import printable
from estimator_cls.data.readers.archive import ARCHIVE_SUFFIXES
from estimator_cls.data.readers.inventory import Inventory
from estimator_cls.data.sources import read_head
from estimator_cls.data.unread_formats import WEBDATASET, format_of, remedy_for

__all__ = ["unread_files", "unread_labels"]

# The start of YOLO's, LabelMe's and Pascal VOC's file for one image.
_ANNOTATION = re.compile(rb'\A\d+( +[\d.e-]+){4}|"shapes"|<object>')


def unread_files(files: Inventory) -> list[Skipped]:
    """List the archives, and the files in formats that are not read, as left out."""
    skipped = []
    for path in (*files.others, *files.documents):
        if found := format_of(path):
            skipped.append(Skipped(printable(path), found.name))
        elif path.lower().endswith(ARCHIVE_SUFFIXES):
            skipped.append(Skipped(printable(path), "an archive inside the data"))
    return skipped


def unread_labels(files: Inventory, beside_class_folders: bool = False) -> list[str]:
    """Say what seems to hold the labels and is not read, with a remedy for each kind.

    Beside class folders, only a file whose name or content says `labels` counts.
    """
    paths = [*files.documents, *files.others]
    if beside_class_folders:
        paths = [path for path in paths if "label" in path.rpartition("/")[2].lower()]
    reasons = [_files_for_each_image(files), remedy_for(map(printable, paths))]
    archives = [path for path in paths if path.lower().endswith(ARCHIVE_SUFFIXES)]
    if archives and _is_webdataset(files, archives[0]):
        shards = some(map(printable, archives), 3)
        reasons.append(f"{shards} are WebDataset shards, which are not read. {WEBDATASET.remedy}")
    elif archives:
        reasons.append(
            f"It holds archives ({some(map(printable, archives))}). Pass one as --data or, if each "
            "is a class or a split, unpack each into a folder of that name."
        )
    return list(filter(None, reasons))


def _files_for_each_image(files: Inventory) -> str:
    companions = sorted(
        p for p in files.companions if p.lower().endswith((".txt", ".json", ".xml"))
    )
    if 2 * len(companions) <= len(files.photos):
        return ""
    heads = {path: read_head(files.root / path, 4096) for path in companions[:5]}
    example = next((path for path, head in heads.items() if _ANNOTATION.search(head)), None)
    if example is None:
        return ""
    return (
        f"The images have label files of their own, such as {printable(example)!r}, as YOLO and "
        "LabelMe write them. Those are not read. Export the labels as COCO's JSON, or as Pascal "
        "VOC with Annotations/ beside JPEGImages/, or write a CSV with the columns path and label."
    )


def _is_webdataset(files: Inventory, archive: str) -> bool:
    damage = tarfile.TarError, OSError, EOFError
    with contextlib.suppress(*damage), tarfile.open(files.root / archive) as members:
        return any(format_of(each.name) is WEBDATASET for each in itertools.islice(members, 9))
    return False
