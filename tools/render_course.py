"""Runs the course's notebooks without Jupyter, and writes the figures that docs/course.md shows.

A cell's figure is written if the cell's metadata has the key `figure`, whose value is the file's stem.
"""

import argparse
import ast
import io
import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from unittest import mock

import matplotlib.pyplot as plt
from PIL import Image

ROOT = Path(__file__).parents[1]
COURSE_DIRECTORY = ROOT / "examples" / "course"


def run_cell(source, namespace):
    """Returns the text and the figures that Jupyter would show for the cell."""
    figures, statements = [], ast.parse(source).body

    def collect_figure():
        figures.append(plt.gcf())
        plt.close()

    expression = statements.pop().value if isinstance(statements[-1], ast.Expr) else ast.Constant(None)
    with mock.patch.object(plt, "show", collect_figure), redirect_stdout(io.StringIO()) as text:
        exec(compile(ast.Module(statements, []), "<cell>", "exec"), namespace)
        if (value := eval(ast.unparse(expression), namespace)) is not None:
            print(repr(value))
    return text.getvalue(), [value.figure()] if hasattr(value, "figure") else figures


def run_notebook(path, output_directory):
    """Prints each cell's text, and returns the notebook's variables. Raises if a cell shows nothing."""
    namespace = {}
    plt.switch_backend("agg")
    with mock.patch.object(sys, "path", [str(path.parent), *sys.path]):
        for cell in json.loads(path.read_text("utf-8"))["cells"]:
            if cell["cell_type"] != "code":
                continue
            text, figures = run_cell("".join(cell["source"]), namespace)
            if not text and not figures:
                raise ValueError(f"Cell {cell['id']} of {path.name} has no output. Print or draw its result.")
            print(text, end="")
            if stem := cell["metadata"].get("figure"):
                encoded = io.BytesIO()
                figures[0].savefig(encoded, format="png", dpi=80)
                image = Image.open(encoded).convert("RGB").quantize(128, Image.Quantize.FASTOCTREE)
                image.save(output_directory / f"{stem}.png", optimize=True)
    return namespace


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("notebooks", nargs="*", type=Path, default=sorted(COURSE_DIRECTORY.glob("*.ipynb")))
    parser.add_argument("--out", type=Path, default=ROOT / "docs" / "figures" / "course")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    for notebook in arguments.notebooks:
        run_notebook(notebook, arguments.out)
