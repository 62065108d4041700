"""Runs in each Jupyter kernel as it starts: variables, randomness and forms of results."""

import importlib
import json
import os
import random
import sys
import tempfile
from typing import Any

from IPython.core.formatters import BaseFormatter
from IPython.core.getipython import get_ipython

MAX_TABLE_CELLS = 100_000

shell: Any = get_ipython()
# What the current cell's variables have covered.
covered: dict[str, str | None] = {}


def reseed() -> None:
    random.seed()
    vars(tempfile)["_name_sequence"] = None
    for module in ("numpy.random", "torch"):
        if module in sys.modules:
            sys.modules[module].seed()


def before_cell(_: object) -> None:
    importlib.invalidate_caches()  # a package may have been installed since the last cell
    metadata = shell.kernel.get_parent()["metadata"]
    if (sandbox_env := metadata.pop("sandbox_env", None)) is not None:
        os.environ.update(sandbox_env)
        reseed()
    for name, value in metadata.pop("env", {}).items():
        covered[name] = os.environ.get(name)
        os.environ[name] = value


def after_cell(_: object) -> None:
    while covered:
        name, value = covered.popitem()
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def as_table(frame: Any) -> dict[str, Any] | None:
    if frame.size > MAX_TABLE_CELLS:
        return None
    return {
        str(name): json.loads(column.to_json(orient="values", date_format="iso", double_precision=15, default_handler=str))
        for name, column in frame.items()
    }


def as_json(value: object) -> object:
    try:
        return json.loads(json.dumps(value, allow_nan=False))
    except (TypeError, ValueError, RecursionError):
        return None


def as_chart(figure: Any) -> dict[str, Any] | None:
    from e2b_charts import chart_figure_to_dict

    try:
        # In JSON's terms, which have no NaN and no NumPy.
        chart: dict[str, Any] = json.loads(json.dumps(chart_figure_to_dict(figure), default=plain), parse_constant=lambda _: None)
    except Exception:  # noqa: BLE001  (it reads only some kinds of figure, and the picture is there all the same)
        return None
    return chart or None


def plain(value: Any) -> object:
    return value.tolist() if hasattr(value, "tolist") else getattr(value, "value", str(value))


class ChartFormatter(BaseFormatter):
    format_type = "application/vnd.kiln.chart+json"
    print_method = "_repr_kiln_chart_"
    _return_type = dict

    # Matplotlib takes a figure's printers out of every formatter when it chooses a backend.
    def __call__(self, value: object) -> dict[str, Any] | None:
        figures = sys.modules.get("matplotlib.figure")
        return as_chart(value) if figures and isinstance(value, figures.Figure) else None


class TableFormatter(BaseFormatter):
    format_type = "application/vnd.kiln.table+json"
    print_method = "_repr_kiln_table_"
    _return_type = dict


def show_results() -> None:
    display = shell.display_formatter
    table = display.formatters[TableFormatter.format_type] = TableFormatter(parent=display)
    display.formatters[ChartFormatter.format_type] = ChartFormatter(parent=display)
    for module in ("pandas", "pandas.core.frame"):
        table.for_type_by_name(module, "DataFrame", as_table)
    for kind in (dict, list):
        display.formatters["application/json"].for_type(kind, as_json)
    # The SDKs expect a string with no quotes round it.
    display.formatters["text/plain"].for_type(str, lambda text, printer, _: printer.text(repr(text) if len(printer.stack) > 1 else text))


shell.events.register("pre_run_cell", before_cell)
shell.events.register("post_run_cell", after_cell)
show_results()
