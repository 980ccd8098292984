"""The figures of the thesis's chapter 2, from the histories of finished runs."""

import numpy as np
from common import LAYERS
from matplotlib.figure import Figure

import keras_ocrnn as ko


def curves(runs, key, label, path, baseline=None):
    """One panel per length in `runs[length][cell]`, of `key` against the training step."""
    figure = Figure((4.4 * max(len(runs), 2), 3.8), layout="constrained")
    legend = {}
    for axes, (length, cells) in zip(figure.subplots(1, len(runs), squeeze=False)[0], runs.items(), strict=True):
        for cell, run in cells.items():
            if key in run.history[0]:
                steps, values = ([row[name] for row in run.history] for name in ("step", key))
                (legend[cell],) = axes.plot(steps, values, color=f"C{list(LAYERS).index(cell)}", linewidth=1.2)
        if baseline:
            legend["baseline"] = axes.axhline(baseline(length), color="k", linestyle="--", linewidth=0.8)
        axes.set(title=f"T = {length}", xlabel="training step", ylabel=label, yscale="log")
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=len(legend), frameon=False, fontsize=9)
    figure.savefig(path, dpi=90)


def _steps_with_a_matrix(run):
    return [row["step"] for row in run.history if np.isfinite(row.get("orthogonality_error", np.nan))]


def pseudospectra(cells, path, grid):
    """A row per orthogonal cell, at four evenly spaced moments of its training."""
    cells = {cell: run for cell, run in cells.items() if _steps_with_a_matrix(run)}
    if not cells:
        return
    figure = Figure((9.5, 2.2 * len(cells)), layout="constrained")
    panels = figure.subplots(len(cells), 4, squeeze=False)
    for row, (cell, run) in zip(panels, cells.items(), strict=True):
        steps = _steps_with_a_matrix(run)
        for axes, share in zip(row, np.arange(1, 5) / 4, strict=True):
            step = steps[int(np.ceil(share * len(steps))) - 1]
            found = ko.diagnostics.pseudospectrum(run.matrix(step), grid)
            ko.diagnostics.plot_pseudospectrum(found, axes, colorbar=axes is row[-1])
            axes.set(xlabel=None, ylabel=cell if axes is row[0] else None)
            axes.set_title(f"step {step}", fontsize=9)
    figure.savefig(path, dpi=90)


def draw(runs, options, numbers, label, baseline):
    """A task's three figures: loss, orthogonality and pseudospectra."""
    loss, orthogonality, spectra = (options.runs / f"figure-{number}.png" for number in numbers)
    curves(runs, "loss", label, loss, baseline)
    curves(runs, "orthogonality_error", "‖WᵀW − I‖", orthogonality)
    pseudospectra(next(iter(runs.values())), spectra, 20 if options.quick else 150)
    print(f"\nFigures {', '.join(numbers)} are in {options.runs}.")
