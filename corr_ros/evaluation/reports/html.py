"""A self-contained HTML report: summary fields, charts, images and tables.

It loads no external resource, and may run only plotly.js and templates/report.js.
"""

import base64
import hashlib
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.resources import files
from pathlib import Path

from jinja2 import Environment, StrictUndefined

from corr_ros import __version__
from corr_ros.evaluation.reports.charts import Chart, LineChart, PathChart
from corr_ros.evaluation.reports.figures import encode_data_uri, serialise_charts
from corr_ros.evaluation.reports.tables import ReportCell, format_csv_table, format_latex_table
from corr_ros.geometry.arrays import Bytes
from corr_ros.io.files import write_atomic

__all__ = [
    "LineChart",
    "PathChart",
    "Report",
    "ReportImage",
    "ReportSection",
    "render_report",
    "write_report",
]

_TEMPLATES = Path(__file__).parent / "templates"


@dataclass(frozen=True, slots=True, eq=False)
class ReportImage:
    caption: str
    image: Bytes | bytes  # grey or BGR, as from `draw_matches`; or a JPEG file's content


@dataclass(frozen=True, slots=True, eq=False)
class ReportSection:
    """A section of a report, which shows one at a time."""

    title: str
    remarks: Sequence[str] = ()
    charts: Sequence[Chart] = ()


@dataclass(frozen=True, slots=True, eq=False)
class Report:
    """The content of a report. All text is HTML-escaped, and empty parts are omitted."""

    title: str
    subtitle: str = ""
    warnings: Sequence[str] = ()
    summary_fields: Sequence[tuple[str, str]] = ()  # headline metrics: name and value
    charts: Sequence[Chart] = ()
    tables: Mapping[str, Sequence[Sequence[object]]] | None = None  # by title; header row first
    images: Sequence[ReportImage] = ()
    settings: str = ""  # YAML text of the settings
    remarks: Mapping[str, str] = field(default_factory=dict)  # under a table's title, by title
    sections: Sequence[ReportSection] = ()
    sections_title: str = "Details"
    folded_tables: Collection[str] = ()  # titles of the tables that are collapsed at first


def write_report(path: Path, report: Report) -> None:
    write_atomic(path, render_report(report))


def render_report(report: Report) -> str:
    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    environment.filters |= {
        "serialise": serialise_charts,
        "embedded": encode_data_uri,
        "cell": ReportCell.from_value,
        "csv_uri": lambda rows: _encode_text_uri(format_csv_table(rows)),
        "latex_uri": lambda rows: _encode_text_uri(format_latex_table(rows)),
    }
    scripts = [_read_plotly_script(), (_TEMPLATES / "report.js").read_text(encoding="utf-8")]
    hashes = [base64.b64encode(hashlib.sha256(s.encode()).digest()).decode() for s in scripts]
    template = environment.from_string((_TEMPLATES / "report.html").read_text(encoding="utf-8"))
    return template.render(report=report, scripts=scripts, hashes=hashes, version=__version__)


def _read_plotly_script() -> str:
    """Return plotly.js with its module factory in parentheses, so that V8 parses it only once."""
    script = (files("plotly") / "package_data/plotly.min.js").read_text(encoding="utf-8")
    return re.sub(r"(?s): this, \(\) => (\{.*\})\)\);\s*$", r": this, (function () \1)));", script)


def _encode_text_uri(text: str) -> str:
    content = base64.b64encode(text.encode(errors="replace")).decode()
    return f"data:text/plain;charset=utf-8;base64,{content}"
