"""Test data and matplotlib helpers for the tests of plots and of the report."""

import itertools

import numpy as np
import pandas as pd
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.text import Text

SPECIAL_LABELS = [
    "<b>bold</b> &amp;",
    "</script><!--",
    "$5 to $x^{",
    "_private",
    "身高(厘米)",
    "long " * 39 + "label",
]


def create_axes(size=(6.4, 4.8)):
    figure = Figure(size, layout="constrained")
    FigureCanvasAgg(figure)
    return figure.add_subplot()


def list_drawn_texts(ax):
    ax.figure.canvas.draw()
    return [text for text in ax.figure.findobj(Text) if text.get_visible() and text.get_text()]


def find_overlapping_labels(ax):
    ax.figure.canvas.draw()
    boxes = [(text.get_text(), text.get_window_extent()) for text in ax.texts if text.get_visible()]
    return [
        (a, b)
        for (a, box_a), (b, box_b) in itertools.combinations(boxes, 2)
        if box_a.overlaps(box_b)
    ]


def make_rank_two_table(row_count, column_count=8, seed=0):
    """Return a rank-2 signal plus small Gaussian noise, with columns x0, x1 and so on."""
    rng = np.random.default_rng(seed)
    directions = np.linalg.qr(rng.normal(size=(column_count, 2)))[0].T
    table = rng.normal(size=(row_count, 2)) * [8, 5] @ directions
    table += 0.3 * rng.normal(size=table.shape)
    return pd.DataFrame(table, columns=[f"x{column}" for column in range(column_count)])


def make_spectra(column_count=400):
    rng = np.random.default_rng(0)
    bands = np.exp(
        -((np.linspace(0, 1, column_count) - np.array([[0.2], [0.5], [0.8]])) ** 2) / 0.002
    )
    table = rng.normal(size=(40, 3)) * [3, 2, 1] @ bands
    table += 0.01 * rng.normal(size=table.shape)
    return pd.DataFrame(table, columns=[f"nm{900 + 2 * step}" for step in range(column_count)])


def make_special_label_table():
    """Return a table whose row, column and category names are `SPECIAL_LABELS`."""
    table = make_rank_two_table(len(SPECIAL_LABELS), len(SPECIAL_LABELS)).set_axis(
        SPECIAL_LABELS, axis=1
    )
    return table.set_axis(SPECIAL_LABELS).assign(**{"$<i>_kind$": SPECIAL_LABELS})
