"""The parts of a folder that bring their own labels: TFRecords, Parquet, Arrow and Pascal VOC."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from estimator_cls.config.data import DataConfig
from estimator_cls.data.index import split_named
from estimator_cls.data.listing import Listing, printable
from estimator_cls.data.readers.files import is_columnar_name
from estimator_cls.data.readers.inventory import Inventory
from estimator_cls.data.readers.parquet import holds_images, read_columnar
from estimator_cls.data.readers.records import read_records
from estimator_cls.data.readers.voc import is_voc, read_voc

__all__ = ["Packages"]

_VOC = "Annotations"
_VOC_FILE = re.compile(r"(?P<home>(.*/)?)annotations/.*\.xml", re.IGNORECASE)


class Packages:
    """A folder's packages, each under the name by which `data.label_files` chooses it.

    Attributes:
        tables: The Parquet and Arrow files that only name their images.
    """

    def __init__(self, files: Inventory, config: DataConfig, cache_dir: Path | None) -> None:
        self._files, self._cache_dir = files, cache_dir
        self.tables: list[str] = []
        self._shards: dict[str, list[Path]] = defaultdict(list)
        self._homes: dict[str, str] = {}
        is_decided = config.labels_from in ("folders", "file_names")
        for shard in () if is_decided else files.shards:
            if is_columnar_name(shard) and not holds_images(files.root / shard):
                self.tables.append(shard)
                continue
            home = self._home_of(shard)
            suffix = posixpath.splitext(shard)[1] if is_columnar_name(shard) else ".tfrecord"
            name = printable(posixpath.join(home, f"*{suffix}"))
            self._shards[name].append(files.root / shard)
            self._homes[name] = home
        found = filter(None, map(_VOC_FILE.fullmatch, files.documents))
        homes = sorted({match["home"] for match in found})
        self._voc_homes = [home for home in homes if is_voc(files.root / home)]

    def _home_of(self, shard: str) -> str:
        """Find the folder of a shard's data set, which may have a folder for each split."""
        folder = posixpath.dirname(shard)
        parent = posixpath.dirname(folder)
        is_hubs_split = (self._files.root / parent / "dataset_dict.json").is_file()
        return parent if is_hubs_split or split_named(posixpath.basename(folder)) else folder

    @property
    def names(self) -> list[str]:
        """The packages' names. The VOC folders of several years or splits count as one."""
        return [*self._shards, *[_VOC] * bool(self._voc_homes)]

    def has(self, names: Sequence[str]) -> bool:
        """Tell whether all of some names are those of packages."""
        return set(names) <= set(self.names)

    def includes(self, path: str) -> bool:
        """Tell whether a file, such as a list of one split, is part of a package."""
        lower = path.lower()
        folders = ("annotations/", "imagesets/")
        return any(lower.startswith(h.lower() + f) for h in self._voc_homes for f in folders)

    def read(self, names: Sequence[str], config: DataConfig) -> Listing:
        """List some packages, with ids that start from the top of the folder."""
        root, parts = self._files.root, []
        for name in names:
            if name == _VOC:
                for home in self._voc_homes:
                    split = self._files.tree.split_of(home)
                    parts.append(read_voc(root / home, config, split).below(home))
            else:
                read = read_columnar if is_columnar_name(name) else read_records
                home = self._homes[name]
                listing = read(self._shards[name], root / home, config, self._cache_dir)
                parts.append(listing.below(home))
        return Listing.joined(parts)
