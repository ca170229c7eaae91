"""The report's section on smaller models, which `shrink` adds to a page that is already written."""

import re

from estimator_cls.analysis.charts import frontier_charts
from estimator_cls.analysis.pages import render
from estimator_cls.runs.folder import RunFolder
from estimator_cls.runs.frontier import Frontier
from estimator_cls.support import atomic

__all__ = ["add_frontier", "frontier_html"]

# Users' text is escaped, so only our candidate tags can match.
_PLACE = re.compile(r'(<section id="frontier">.*?</section>\s*)?(?=<section id="export">)', re.S)


def frontier_html(frontier: Frontier) -> str:
    """Render the section."""
    return render("frontier", frontier=frontier, charts=frontier_charts(frontier)) + "\n"


def add_frontier(run: RunFolder, frontier: Frontier) -> None:
    """Put the section into a run's report. Writing the page anew would lose an audit in it."""
    if run.report_file.is_file():
        page = run.report_file.read_text("utf-8", "replace")
        atomic.write_text(run.report_file, _PLACE.sub(lambda _: frontier_html(frontier), page, 1))
