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
        return some([row["name"] for row in self])

    def _records(self) -> Iterable[Record]:
        return self


def networks() -> Networks:
    """List the networks that `train` takes by name.

    Returns:
        A row for each.
    """
    rows = Networks()
    for network in NETWORKS.values():
        facts = {"name": network.name, "size": network.image_size, "gflops": network.gflops}
        rows.append(facts | {"weights": network.weights_origin, "licence": network.licence})
    return rows
