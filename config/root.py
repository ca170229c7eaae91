"""The `Config` class, which holds all the sections."""

from typing import Annotated, Self

from pydantic import Field

from estimator_cls.config.data import DataConfig
from estimator_cls.config.decision import DecisionConfig
from estimator_cls.config.export import ExportConfig
from estimator_cls.config.model import ModelConfig
from estimator_cls.config.plugins import PluginsConfig
from estimator_cls.config.project import ProjectConfig
from estimator_cls.config.scopes import Scope
from estimator_cls.config.section import Section
from estimator_cls.config.session import SessionConfig
from estimator_cls.config.train import TrainConfig

__all__ = ["Config"]


class Config(Section):
    """All the sections, as they stand in a config file. A null leaves the choice to the run."""

    project: Annotated[ProjectConfig, Scope.MACHINE | Scope.PER_HOST] = Field(
        default_factory=ProjectConfig
    )
    data: Annotated[DataConfig, Scope.TASK | Scope.DATA_SOURCE] = Field(default_factory=DataConfig)
    model: Annotated[ModelConfig, Scope.FIXED | Scope.NETWORK] = Field(default_factory=ModelConfig)
    train: Annotated[TrainConfig, Scope.SHRINK_STUDENTS] = Field(default_factory=TrainConfig)
    decision: Annotated[DecisionConfig, Scope.FIXED | Scope.TASK] = Field(
        default_factory=DecisionConfig
    )
    session: Annotated[SessionConfig, Scope.MACHINE | Scope.PER_HOST | Scope.SHRINK_RUNS] = Field(
        default_factory=SessionConfig
    )
    export: ExportConfig = Field(default_factory=ExportConfig)
    plugins: PluginsConfig = Field(default_factory=PluginsConfig)

    @classmethod
    def get_default(cls) -> Self:
        """Return a config that holds the process-wide instance of each section."""
        return cls(**{name: section.get_default() for name, section in cls()})

    def make_default(self) -> None:
        """Make each section of this config the process-wide instance of its class."""
        for _, section in self:
            section.make_default()
