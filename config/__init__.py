"""Typed, validated settings. `SomeConfig.get_default()` is a section's process-wide instance."""

from estimator_cls.config.data import DataConfig
from estimator_cls.config.decision import DecisionConfig
from estimator_cls.config.export import ExportConfig
from estimator_cls.config.loading import load_config, save_config
from estimator_cls.config.model import ModelConfig
from estimator_cls.config.plugins import PluginsConfig
from estimator_cls.config.project import ProjectConfig
from estimator_cls.config.root import Config
from estimator_cls.config.session import SessionConfig
from estimator_cls.config.train import TrainConfig

__all__ = [
    "Config",
    "DataConfig",
    "DecisionConfig",
    "ExportConfig",
    "ModelConfig",
    "PluginsConfig",
    "ProjectConfig",
    "SessionConfig",
    "TrainConfig",
    "load_config",
    "save_config",
]
