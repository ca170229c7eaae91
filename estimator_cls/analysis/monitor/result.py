"""What `monitor` has found, in words, as JSON and as a page."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from estimator_cls.data.index import Example
from estimator_cls.errors import counted
from estimator_cls.metrics.drift import CLASS_MIX, Shift
from estimator_cls.support.results import Record, Result, framed

__all__ = ["FEWEST_SCENES", "Drift", "ShownShift"]

_FORMAT_VERSION = 1
# Fewer can show a gross change, but cannot show that there is none.
FEWEST_SCENES = 20
# What a photo is if it lies below a measure's usual values, and if above them.
_WORDS = {
    "novelty": ("familiar", "unfamiliar to the model"),
    "confidence": ("answered with doubt", "answered surely"),
    "brightness": ("dark", "bright"),
    "contrast": ("low in contrast", "high in contrast"),
    "sharpness": ("blurred", "sharp or noisy"),
    "red_to_blue": ("bluish", "reddish"),
    "green": ("purplish", "greenish"),
    "highlights_red_to_blue": ("bluish in their highlights", "reddish in their highlights"),
    "highlights_green": ("purplish in their highlights", "greenish in their highlights"),
}


class ShownShift(NamedTuple):
    """A shift, with the photos that show it best."""

    shift: Shift
    examples: Sequence[Example]

    @property
    def sentence(self) -> str:
        """What has changed, and by how much."""
        measure, side, edge, usual, now, _ = self.shift
        trait = f"called {edge!r}" if measure == CLASS_MIX else _WORDS[measure][side == "above"]
        return f"{now:.0%} of the photos are {trait}, against the usual {usual:.0%}."


@dataclass(frozen=True, repr=False)
class Drift(Result):
    """How some photos compare with a model's usual ones. Its table has a row for each shift."""

    data: str
    # What they were compared with, in words.
    reference: str
    photos: int
    # Near-identical frames count once, and of very many photos only a sample is judged.
    scenes: int
    _shifts: Sequence[ShownShift]
    _usual_scenes: int

    @property
    def images_shifted(self) -> bool:
        """Whether the photos look different, or are less familiar to the model."""
        return any(shown.shift.measure != CLASS_MIX for shown in self._shifts)

    @property
    def classes_shifted(self) -> bool:
        """Whether some class is given more or less often."""
        return any(shown.shift.measure == CLASS_MIX for shown in self._shifts)

    @property
    def shifted(self) -> bool:
        """Whether either has shifted, for which the command exits with status 1."""
        return bool(self._shifts)

    def sentence(self) -> str:
        """Give the verdict, with what it rests on."""
        kinds = {"images": self.images_shifted, "mix of classes": self.classes_shifted}
        changed = " and the ".join(kind for kind, has_shifted in kinds.items() if has_shifted)
        is_enough = min(self.scenes, self._usual_scenes) >= FEWEST_SCENES
        verdict = "Nothing has shifted" if is_enough else "Too few to tell"
        if changed:
            verdict = f"The {changed} {'have' if self.images_shifted else 'has'} shifted"
        judged = f", judged by {counted(self.scenes, 'scene')}," * (self.scenes < self.photos)
        return f"{verdict}: {counted(self.photos, 'photo')}{judged} against {self.reference}."

    def to_dict(self) -> dict[str, Any]:
        """Give what `--json` writes."""
        facts = ("data", "photos", "scenes", "shifted", "images_shifted", "classes_shifted")
        return {
            "format_version": _FORMAT_VERSION,
            **{name: getattr(self, name) for name in facts},
            "sentence": self.sentence(),
            "shifts": list(self._records()),
        }

    def html(self) -> str:
        """Render the page that shows each shift's photos."""
        from estimator_cls.analysis.pages import render

        return render("drift", result=self, shifts=self._shifts)

    def _headline(self) -> str:
        return self.sentence()

    def _records(self) -> Iterator[Record]:
        for shown in self._shifts:
            examples = [example.id for example in shown.examples]
            yield {**shown.shift._asdict(), "sentence": shown.sentence, "examples": examples}

    def _repr_html_(self) -> str:
        return framed(self.html())
