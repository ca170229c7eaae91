"""`networks`: list the networks that `train` takes by name."""

from collections.abc import Iterable
from typing import Any

from estimator_cls.backbones.catalogue import NETWORKS
from estimator_cls.data.layout import some
from estimator_cls.support.results import Record, Result

__all__ = ["Networks", "networks"]


class Networks(Result, list[dict[str, Any]]):
    """A list with each network's `name`, input `size`, `gflops`, `weights` and `licence`."""

    def _headline(self) -> str:
        return some([own["name"] for own in self])

    def _records(self) -> Iterable[Record]:
        return self


def networks() -> Networks:
    """List the networks that `train` takes by name.

    Returns:
        A row for each.
    """
    rows = Networks()
    for own in NETWORKS.values():
        weights = f"keras.applications.{own.source}" if own.kind == "application" else own.source
        facts = {"name": own.name, "size": own.image_size, "gflops": own.gflops}
        rows.append(facts | {"weights": weights or "none", "licence": own.licence})
    return rows
