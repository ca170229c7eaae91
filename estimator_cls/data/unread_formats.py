"""Formats that people keep images or labels in, which are not read, and how to convert each."""

import os
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

__all__ = [
    "ARRAYS_REMEDY",
    "DICOM",
    "WEBDATASET",
    "UnreadFormat",
    "format_of",
    "holds_pictures",
    "remedy_for",
]

ARRAYS_REMEDY = (
    "and in Python call api.train((images, labels)), with uint8 images of shape "
    "[count, height, width] or [count, height, width, 3]."
)


class UnreadFormat(NamedTuple):
    """A format by its name and suffixes, and what to do with data in it."""

    name: str
    suffixes: tuple[str, ...]
    remedy: str
    is_picture: bool = False


DICOM = UnreadFormat(
    "DICOM",
    (".dcm", ".dicom"),
    "Convert each file to a 16-bit PNG, as DCMTK's `dcmj2pnm +on2 scan.dcm scan.png` does. That "
    "also turns MONOCHROME1, which is stored inverted, the right way round.",
    is_picture=True,
)
WEBDATASET = UnreadFormat(
    "WebDataset",
    (".cls",),
    "In Python, pass the shards on: api.train(datasets.load_dataset('webdataset', "
    "data_files={'train': 'FOLDER/train/*.tar', 'test': 'FOLDER/test/*.tar'}), "
    "settings={'data.manifest.label_column': 'cls'}).",
)
_FORMATS = (
    DICOM,
    UnreadFormat(
        "video",
        (".mp4", ".avi", ".mov", ".mkv", ".webm", ".mpg", ".mpeg", ".m4v", ".wmv"),
        "Extract each clip's frames into a folder of its own, as `ffmpeg -i clip.mp4 "
        "frames/CLASS/clip/%04d.jpg` does. Then --data frames --pattern '{label}/{group}/*' keeps "
        "a clip's frames in one group, on one side of the split.",
        is_picture=True,
    ),
    UnreadFormat(
        "camera raw",
        (".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf", ".rw2"),
        "Export the photos as JPEG or 16-bit TIFF.",
        is_picture=True,
    ),
    UnreadFormat("NumPy", (".npz", ".npy"), f"Load them with numpy.load, {ARRAYS_REMEDY}"),
    UnreadFormat(
        "MATLAB",
        (".mat",),
        "Load it with scipy.io.loadmat. If it has the labels, write them to a CSV with the columns "
        f"path and label. If it has the images, take those out too, {ARRAYS_REMEDY}",
    ),
    UnreadFormat("HDF5", (".h5", ".hdf5"), f"Load the arrays with h5py, {ARRAYS_REMEDY}"),
    UnreadFormat(
        "spreadsheet",
        (".xls", ".ods", ".numbers"),
        "Save it as .xlsx or CSV.",
    ),
    WEBDATASET,
)
_BY_SUFFIX = {suffix: each for each in _FORMATS for suffix in each.suffixes}


def format_of(name: str) -> UnreadFormat | None:
    """Recognise a format that is not read, by a file's name."""
    return _BY_SUFFIX.get(os.path.splitext(name)[1].lower())


def holds_pictures(name: str) -> bool:
    """Tell whether a file is in a format that is not read, and that holds nothing but pictures."""
    found = format_of(name)
    return bool(found and found.is_picture)


def remedy_for(names: Iterable[str]) -> str:
    """Name the commonest unread format among some files, with its remedy, or return ""."""
    formats = {name: found for name in names if (found := format_of(name))}
    if not formats:
        return ""
    commonest, count = Counter(formats.values()).most_common(1)[0]
    first = next(name for name, found in formats.items() if found == commonest)
    subject = f"{first} and {count - 1:,} more are" if count > 1 else f"{first} is"
    return f"{subject} in a format that is not read: {commonest.name}. {commonest.remedy}"
