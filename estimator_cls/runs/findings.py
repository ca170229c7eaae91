"""What is known to be wrong or doubtful about a model. A run writes it, and the gate reads it."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

__all__ = ["BLOCKING_CODES", "Finding", "blocking", "merged"]

# The gate refuses a model that has one of these. docs/validation.md describes every code.
BLOCKING_CODES = (
    "no_better_than_guessing",
    "target_not_shown",
    "target_contradicted",
    "score_rests_on_copies",
)


@dataclass(frozen=True)
class Finding:
    """One thing that is wrong or doubtful about a model.

    Exports carry their findings, so a message counts the user's images and does not name them.
    """

    code: str
    # Stored, so that a release that does not know the code still refuses the model.
    blocks: bool
    message: str
    remedy: str

    @classmethod
    def of(cls, code: str, message: str, remedy: str) -> Self:
        """Make a finding, which blocks if its code is one of `BLOCKING_CODES`."""
        return cls(code, code in BLOCKING_CODES, message, remedy)

    def __str__(self) -> str:
        return f"{self.message} {self.remedy} [{self.code}{', blocks' * self.blocks}]"


def blocking(findings: Iterable[Finding]) -> list[Finding]:
    """Pick the findings for which the gate refuses a model."""
    return [finding for finding in findings if finding.blocks]


def merged(findings: Iterable[Finding], more: Iterable[Finding]) -> list[Finding]:
    """Add those of `more` whose code is new, and put the blocking findings first."""
    findings = list(findings)
    known = {finding.code for finding in findings}
    findings += [finding for finding in more if finding.code not in known]
    return sorted(findings, key=lambda finding: not finding.blocks)
