"""What every result of the API can do: print briefly, become a DataFrame, and show in Jupyter."""

import abc
import html
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from estimator_cls.errors import InputError
from estimator_cls.support.urls import with_urls

if TYPE_CHECKING:
    import pandas

__all__ = ["SHOWN_ROWS", "Record", "Result", "framed", "html_table", "picture_html"]

Record = Mapping[str, object]
SHOWN_ROWS = 25


def picture_html(url: str, side: int = 96) -> str:
    """Show a picture that is given as a data URL."""
    return f'<img alt="" src="{url}" style="max-width:{side}px;max-height:{side}px">' if url else ""


def framed(page: str) -> str:
    """Hold a whole page in a frame, so that its styles stay out of the notebook."""
    style = "width:100%;height:640px;border:1px solid #8884"
    return f'<iframe sandbox style="{style}" srcdoc="{html.escape(page)}"></iframe>'


def html_table(rows: Sequence[Sequence[str]]) -> str:
    """Make a table of cells that are HTML already. The first row has the headings."""
    tagged = (("td" if at else "th", row) for at, row in enumerate(rows))
    lines = ("".join(f"<{tag}>{cell}</{tag}>" for cell in row) for tag, row in tagged)
    return f"<table>{''.join(f'<tr>{line}</tr>' for line in lines)}</table>"


def _cell(value: object) -> str:
    if isinstance(value, float):
        return "" if value != value else f"{value:.3f}"
    text = ", ".join(map(str, value)) if isinstance(value, tuple | list) else value
    return "" if text is None else html.escape(with_urls(str(text)))


class Result(abc.ABC):
    """A result that prints as one line, and has a table."""

    @abc.abstractmethod
    def _headline(self) -> str:
        """Say in one line what it is."""

    @abc.abstractmethod
    def _records(self) -> Iterable[Record]:
        """Give the rows of its table."""

    def _pictures(self, rows: int) -> Sequence[str]:
        """Give the HTML of a picture for each of the first `rows`, if they have any."""
        return ()

    def _below(self) -> str:
        """Give any HTML that follows the table."""
        return ""

    def to_pandas(self) -> "pandas.DataFrame":
        """Give its table as a pandas DataFrame."""
        try:
            import pandas
        except ImportError as error:
            raise InputError("to_pandas() needs pandas: pip install pandas.") from error
        return pandas.DataFrame(list(self._records()))

    def __str__(self) -> str:
        return with_urls(self._headline())

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {self}>"

    def _repr_html_(self) -> str:
        records = list(self._records())
        shown = records[:SHOWN_ROWS]
        names = list(dict.fromkeys(name for record in shown for name in record))
        rows = [[_cell(name) for name in names]]
        rows += [[_cell(record.get(name)) for name in names] for record in shown]
        if pictures := self._pictures(len(shown)):
            rows = [[picture, *row] for picture, row in zip(["", *pictures], rows, strict=True)]
        more = f"<p>to_pandas() has all {len(records):,} rows.</p>" * (len(records) > len(shown))
        table = html_table(rows) if shown else ""
        return f"<p><b>{_cell(self._headline())}</b></p>{table}{more}{self._below()}"
