"""What tells where a model came from: its id, its recipe, and the card that a server shows.

TensorFlow Serving gives its clients no file of an export, but it lists every signature. So a short
manifest, the card, is the method name of the loader's own signature, which nothing else reads.
"""

import hashlib
import json
import re
from pathlib import Path

from estimator_cls.config import Config
from estimator_cls.config.loading import Settings, flatten, keys_in
from estimator_cls.config.scopes import Scope
from estimator_cls.runs.manifest import Manifest, write_manifest
from estimator_cls.support import atomic

__all__ = [
    "INIT_SIGNATURE",
    "card_of",
    "model_id",
    "record_manifest",
    "shareable_recipe",
    "with_card",
]

INIT_SIGNATURE = "__saved_model_init_op"
_GRAPH_FILE = "saved_model.pb"
_RECIPE_SECTIONS = ("data.", "model.", "train.")
# A run fills these in even if its head is solved in closed form, and nothing reads them.
_FOR_GRADIENT_STEPS = (
    *keys_in(Scope.LAST_STAGE),
    *("data.augment.", "model.dropout", "model.batch_norm", "train.eval_every", "train.patience"),
    *("train.backbone_rate_factor", "train.layer_decay", "train.unfreeze_share"),
)
# Of a converted file's own fields, a card has one.
_CARD_FIELDS = Manifest.model_fields.keys() - {"usual"} | {"quantize"}


def model_id(checkpoint_path: str) -> str:
    """Name a checkpoint's values. Its index has a checksum of each."""
    return hashlib.sha256(Path(f"{checkpoint_path}.index").read_bytes()).hexdigest()[:16]


def _is_plain(value: object) -> bool:
    """Whether a setting has only numbers and single words, which no path or address is."""
    if isinstance(value, tuple):
        return all(map(_is_plain, value))
    if isinstance(value, str):
        return bool(re.fullmatch(r"\w+", value))
    return isinstance(value, int | float | None)


def shareable_recipe(config: Config) -> Settings:
    """Pick the settings that shaped a model and differ from their defaults, as JSON values."""
    defaults = flatten(Config())
    is_solved = config.train.tune is False and config.train.head_steps == 1
    return {
        key: list(value) if isinstance(value, tuple) else value
        for key, value in flatten(config).items()
        if key.startswith(_RECIPE_SECTIONS) and value != defaults[key] and _is_plain(value)
        if not (is_solved and key.startswith(_FOR_GRADIENT_STEPS))
    }


def card_of(manifest: Manifest) -> str:
    """Write a manifest as JSON without its long parts, since clients fetch it often."""
    fields = json.loads(manifest.model_dump_json(include=_CARD_FIELDS))
    fields["model"].pop("thresholds", None)
    for holder in filter(None, (fields, fields["figures"])):
        # A class's own metrics have a colon in their names.
        holder["metrics"] = {name: v for name, v in holder["metrics"].items() if ":" not in name}
    return json.dumps(fields)


def with_card(export: Path, card: str) -> bytes:
    """Return the content of a SavedModel's graph file, with this card in place of any other."""
    from estimator_cls.compat.protos import saved_model_pb2

    saved_model = saved_model_pb2.SavedModel.FromString((export / _GRAPH_FILE).read_bytes())
    saved_model.meta_graphs[0].signature_def[INIT_SIGNATURE].method_name = card
    return bytes(saved_model.SerializeToString(deterministic=True))


def record_manifest(export: Path, manifest: Manifest) -> None:
    """Write a SavedModel's card and its manifest."""
    atomic.write_bytes(export / _GRAPH_FILE, with_card(export, card_of(manifest)))
    write_manifest(export, manifest)
