"""The `project` section, which sets the run folder and the cache."""

from typing import Annotated

from pydantic import Field

from estimator_cls.config.scopes import Scope
from estimator_cls.config.section import LocalPath, Section, UserPath

__all__ = ["ProjectConfig"]


class ProjectConfig(Section):
    """Where things are written."""

    model_dir: UserPath | None = Field(
        None, description="The run folder. Null means `runs/<data name>`, or `runs/demo`."
    )
    cache_dir: Annotated[LocalPath | None, Scope.SHRINK_RUNS] = Field(
        None, description="The cache that runs share. Null means the user's cache folder."
    )
    cache_size_gb: Annotated[float, Scope.SHRINK_RUNS] = Field(
        20.0,
        ge=0,
        description="Above this size, training deletes the cache entries that have gone unused "
        "the longest. Entries used in the last day are spared.",
    )
