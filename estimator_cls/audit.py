"""`estimator-cls audit`: what to fix in the data."""

import sys

from estimator_cls import api
from estimator_cls.cli import Command
from estimator_cls.data.layout import some
from estimator_cls.support.terminal import say

__all__ = ["main"]

_SHOWN_ISSUES = 5

_command = Command(
    "audit", "Find likely label errors, copies, leaks between splits, outliers and tiny classes."
)
_command.flag(
    "output",
    tuple,
    ["audit.html"],
    "A .html page, the findings as .json, or a .csv manifest to correct; may be repeated.",
)
_command.flags_from(api.audit)
_command.data_flags()
for _name, _key, _help in (
    ("eval_data", "data.eval_path", "Validation images kept apart from --data."),
    ("network", "model.network", "The pretrained network for the features. Default: dinov2_small."),
    ("image_size", "model.image_size", "The network's input. Default: what train would choose."),
    ("preset", "train.preset", "fast, balanced or accurate, as for train."),
):
    _command.config_flag(_name, _key, _help)
_command.gpu_flag()


def _in_words(labels: str | list[str]) -> str:
    return some([labels] if isinstance(labels, str) else labels) or "none"


@_command.entry_point
def main() -> None:
    """Audit the data, and write the findings."""
    found = api.audit(**_command.options_for(api.audit))
    for title, count in found.counts.items():
        say(f"{title + ':':22}{count:,}")
    issues = found.to_dict()["label_issues"][:_SHOWN_ISSUES]
    if issues:
        say("The likeliest label errors (image: its label, how likely that is -> a likelier one):")
    for issue in issues:
        given, suggested = _in_words(issue["given"]), _in_words(issue["suggested"])
        say(f"  {issue['id']!r}: {given}, {1 - issue['score']:.0%} -> {suggested}")
    for output in _command.flags.output:
        say(f"Wrote {output}")


if __name__ == "__main__":
    sys.exit(main())
