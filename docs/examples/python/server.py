"""Fits a line through the numbers in /fit?y=1,2,3."""

import os
import time

import numpy as np  # type: ignore[import-not-found]
from flask import Flask, request  # type: ignore[import-not-found]

app = Flask(__name__)
imported_at = time.time()


def fit() -> dict[str, float | str]:
    y = np.array(request.args["y"].split(","), dtype=float)
    slope, _ = np.polyfit(np.arange(len(y)), y, 1)
    return {
        "slope": round(float(slope), 6),
        "imported_at": imported_at,
        # A generator made at import would be in the snapshot, and so give every
        # sandbox the same numbers. The kernel's is reseeded for each.
        "request_id": os.urandom(8).hex(),
    }


app.add_url_rule("/fit", view_func=fit)
