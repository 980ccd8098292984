"""How orthogonal a recurrent matrix is, and what that does to memory (section 2.3.4 of Zhu's thesis)."""

from keras_ocrnn.diagnostics.callback import Recorder
from keras_ocrnn.diagnostics.gradients import gradient_norms
from keras_ocrnn.diagnostics.plots import plot_gradient_norms, plot_pseudospectrum, plot_spectrum
from keras_ocrnn.diagnostics.spectra import (
    Pseudospectrum,
    kreiss_constant,
    orthogonality_error,
    pseudospectrum,
    spectrum,
    summary,
    time_scales,
)

__all__ = [
    "Pseudospectrum",
    "Recorder",
    "gradient_norms",
    "kreiss_constant",
    "orthogonality_error",
    "plot_gradient_norms",
    "plot_pseudospectrum",
    "plot_spectrum",
    "pseudospectrum",
    "spectrum",
    "summary",
    "time_scales",
]
