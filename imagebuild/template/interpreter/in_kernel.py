"""Runs in each Jupyter kernel as it starts: variables, randomness and forms of results."""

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


class TableFormatter(BaseFormatter):
    format_type = "application/vnd.kiln.table+json"
    print_method = "_repr_kiln_table_"
    _return_type = dict


def show_results() -> None:
    display = shell.display_formatter
    table = display.formatters[TableFormatter.format_type] = TableFormatter(parent=display)
    for module in ("pandas", "pandas.core.frame"):
        table.for_type_by_name(module, "DataFrame", as_table)
    for kind in (dict, list):
        display.formatters["application/json"].for_type(kind, as_json)
    # The SDKs expect a string with no quotes round it.
    plain = display.formatters["text/plain"]
    plain.for_type(str, lambda text, printer, _: printer.text(repr(text) if len(printer.stack) > 1 else text))


shell.events.register("pre_run_cell", before_cell)
shell.events.register("post_run_cell", after_cell)
show_results()
