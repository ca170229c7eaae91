"""A preset's files on the Hugging Face hub or in a folder, and the preprocessing they state."""

import json
import logging
import os
from pathlib import Path
from typing import Any

import numpy as np

from estimator_cls.errors import InputError, RunError, one_line

__all__ = ["describe_preset", "download_failed", "preset_architecture", "weights_folder"]

_log = logging.getLogger(__name__)
_SCHEME = "hf://"
# One file of weights, or the index of several, as Keras and as the other libraries name them.
_KERAS_WEIGHTS = ("model.weights.h5", "model.weights.json")
_OTHER_WEIGHTS = ("model.safetensors", "model.safetensors.index.json")
# Pillow's numbers, which the transformers library stores.
_RESAMPLING = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic", 4: "area"}


def download_failed(preset: str, error: Exception) -> RunError:
    """Word a failed download for the user, with the ways around it."""
    # The hub gives its reason, such as a licence to accept, below a line with the status.
    reason = one_line(error, 600) or type(error).__name__
    return RunError(
        f"Could not get {preset} ({reason}). Check the name and the connection, and set HF_TOKEN "
        "if it is private or gated. Without a connection, download it elsewhere and give its "
        "folder as model.weights, or start from random weights with --set model.pretrained=false."
    )


def _file(preset: str, name: str, *, download: bool = True) -> Path | None:
    """Find a file of a folder or of `hf://owner/name[@revision]`. None if it has no such file.

    What was downloaded before needs no connection.
    """
    if not preset.startswith(_SCHEME):
        path = Path(preset) / name
        return path if path.is_file() else None
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    repository, _, revision = preset.removeprefix(_SCHEME).partition("@")
    try:
        cached = try_to_load_from_cache(repository, name, revision=revision or None)
        if cached is not None or not download:
            return Path(cached) if isinstance(cached, str) else None
        return Path(hf_hub_download(repository, name, revision=revision or None))
    except errors.HFValidationError as error:
        raise InputError(f"{preset} is not a hub name. Write it as hf://owner/name.") from error
    except Exception as error:  # The HTTP client's own errors come through too.
        offline = isinstance(error, errors.LocalEntryNotFoundError)
        if isinstance(error, errors.EntryNotFoundError) and not offline:
            return None
        raise download_failed(preset, error) from error


def _config_file(preset: str) -> Path:
    config = _file(preset, "config.json")
    if config is None:
        raise download_failed(preset, FileNotFoundError("it has no config.json"))
    return config


def _pinned(preset: str, revision: str | None) -> str:
    return f"{preset.partition('@')[0]}@{revision}" if revision else preset


def weights_folder(preset: str, revision: str | None) -> Path:
    """Download what keras-hub loads a preset from. Left to itself, it would follow `main`."""
    preset = _pinned(preset, revision)
    folder = _config_file(preset).parent
    keras_preset = "registered_name" in _json(preset, "config.json")
    whole, index = _KERAS_WEIGHTS if keras_preset else _OTHER_WEIGHTS
    if not any(_file(preset, name, download=False) for name in (whole, index)) and revision:
        _log.info("Downloading %s.", preset)
    if _file(preset, whole):
        return folder
    shards = _json(preset, index).get("weight_map", {}).values()
    names = {name for entry in shards for name in ([entry] if isinstance(entry, str) else entry)}
    if not names or not all(_file(preset, name) for name in sorted(names)):
        raise download_failed(preset, FileNotFoundError(f"it has no {whole}"))
    return folder


def _json(preset: str, name: str) -> dict[str, Any]:
    path = _file(preset, name)
    try:
        return dict(json.loads(path.read_bytes())) if path else {}
    except (TypeError, ValueError) as error:
        raise InputError(f"{path} is not a JSON object. Download {preset} again.") from error


def _triple(value: list[float] | float) -> tuple[float, ...]:
    return tuple(np.broadcast_to(np.array(value, float), 3).tolist())


def _side(size: dict[str, int] | int) -> int:
    return int(size.get("height") or size["shortest_edge"] if isinstance(size, dict) else size)


def _from_timm(stated: dict[str, Any]) -> dict[str, Any]:
    return {
        "image_size": stated["input_size"][1],
        "mean": _triple(stated["mean"]),
        "std": _triple(stated["std"]),
        "crop_fraction": min(stated.get("crop_pct", 1.0), 1.0),
        "resize_method": stated.get("interpolation", "bicubic"),
    }


def _from_transformers(stated: dict[str, Any]) -> dict[str, Any]:
    resized = _side(stated["size"])
    size = _side(stated["crop_size"]) if stated.get("do_center_crop") else resized
    normalised = stated.get("do_normalize", True)
    deviation = stated["image_std"] if normalised else 1
    return {
        "image_size": size,
        "mean": _triple(stated["image_mean"] if normalised else 0),
        # EfficientNet's processor divides by the deviation twice.
        "std": _triple(np.power(deviation, 2 if stated.get("include_top") else 1).tolist()),
        "crop_fraction": min(stated.get("crop_pct") or size / resized, 1.0),
        "resize_method": _RESAMPLING.get(stated.get("resample", 2), "bilinear"),
    }


def _from_keras(stated: dict[str, Any]) -> dict[str, Any]:
    # Keras states it as pixels * scale + offset, on pixels from 0 to 255.
    scale, offset = _triple(stated.get("scale") or 1), _triple(stated.get("offset") or 0)
    return {
        "image_size": (stated.get("image_size") or [224])[0],
        "mean": tuple(-shift / factor / 255 for factor, shift in zip(scale, offset, strict=True)),
        "std": tuple(1 / factor / 255 for factor in scale),
        "resize_method": stated.get("interpolation", "bilinear"),
    }


def preset_architecture(preset: str) -> dict[str, Any]:
    """Read a preset's `config.json`, less the names of the classes that it was trained on."""
    _config_file(preset)
    config = _json(preset, "config.json")
    class_lists = ("id2label", "label2id", "label_names", "label_descriptions")
    return {key: value for key, value in config.items() if key not in class_lists}


def describe_preset(preset: str) -> dict[str, Any]:
    """Read the `Network` fields that a timm, transformers or Keras preset states.

    Guessing the preprocessing would fail silently, so a preset that does not state it is refused.
    """
    # The hub's cache names a file's folder after its commit.
    revision = _config_file(preset).parent.name if preset.startswith(_SCHEME) else None
    preset = _pinned(preset, revision)
    config = preset_architecture(preset)
    try:
        if "pretrained_cfg" in config:
            fields = _from_timm(config["pretrained_cfg"])
        elif "model_type" in config:
            fields = _from_transformers(_json(preset, "preprocessor_config.json"))
        else:
            fields = _from_keras(_json(preset, "image_converter.json")["config"])
    except (LookupError, TypeError, ValueError) as error:
        raise InputError(
            f"{preset} does not say how its images are prepared, so it may not be an image "
            "network. Choose a timm, transformers or Keras image preset."
        ) from error
    if fields["resize_method"] not in _RESAMPLING.values():
        fields["resize_method"] = "bicubic"
    return {**fields, "revision": revision, "architecture": config}
