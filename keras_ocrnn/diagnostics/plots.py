"""Plots. Each draws on the given Matplotlib axes or on a new figure, and returns the figure."""

import io
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from keras_ocrnn.diagnostics.spectra import Pseudospectrum, pseudospectrum, spectrum


def new_figure(width: float, height: float) -> Any:
    """A figure that needs no display and that pyplot does not keep alive."""
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ImportError('Plots need Matplotlib. In a clone, run: pip install ".[plots]"') from error
    return Figure((width, height), layout="constrained")


def to_png(figure: Any) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=100)
    return buffer.getvalue()


def _draw_eigenvalues(axes: Any, eigenvalues: np.ndarray, size: float) -> None:
    circle = np.exp(2j * np.pi * np.linspace(0, 1, 400))
    axes.plot(circle.real, circle.imag, color="0.5", linewidth=0.6)
    axes.plot(eigenvalues.real, eigenvalues.imag, "k.", markersize=size)
    axes.set(xlabel="Re z", ylabel="Im z", aspect="equal")


def plot_spectrum(source: Any, axes: Any = None) -> Any:
    """The eigenvalues of W and the unit circle."""
    axes = axes or new_figure(4.5, 4.5).subplots()
    _draw_eigenvalues(axes, spectrum(source), 5)
    return axes.figure


def plot_pseudospectrum(
    source: Any, axes: Any = None, epsilons: Sequence[float] = (0.02, 0.05, 0.1, 0.2), colorbar: bool = True
) -> Any:
    """The ε-pseudospectra of W, or of a `Pseudospectrum`, shaded around the eigenvalues."""
    axes = axes or new_figure(5.5, 4.5).subplots()
    found = source if isinstance(source, Pseudospectrum) else pseudospectrum(source)
    from matplotlib import colormaps

    colors = colormaps["YlOrRd_r"](np.linspace(0.25, 0.9, len(epsilons)))
    shading = axes.contourf(found.real, found.imaginary, found.sigma, [0, *sorted(epsilons)], colors=colors)
    _draw_eigenvalues(axes, found.eigenvalues, 2)
    if colorbar:
        axes.figure.colorbar(shading, ax=axes, label="ε", shrink=0.8)
    return axes.figure


def plot_gradient_norms(curves: np.ndarray | Mapping[str, np.ndarray], axes: Any = None) -> Any:
    """One result of `gradient_norms`, or several by name, on a logarithmic axis."""
    axes = axes or new_figure(6, 4).subplots()
    for name, norms in curves.items() if isinstance(curves, Mapping) else [(None, curves)]:
        axes.plot(np.where(norms > 0, norms, np.nan), label=name, linewidth=1)
    axes.set(xlabel="time step", ylabel="gradient norm", yscale="log")
    if isinstance(curves, Mapping):
        axes.legend()
    return axes.figure
