"""The orRNN, pdRNN and scoRNN cells."""

import keras

from keras_ocrnn.rnn.cell import OrthogonalCell


@keras.saving.register_keras_serializable(package="keras_ocrnn")
class OrRNNCell(OrthogonalCell):
    """The orthographic cell, W = (Ω + √(I − ΩᵀΩ)) D. `OrthogonalCell` lists the arguments."""

    retraction = "orthographic"


@keras.saving.register_keras_serializable(package="keras_ocrnn")
class PdRNNCell(OrthogonalCell):
    """The polar cell, W = (I + Ω) (I + ΩᵀΩ)^(−1/2) D. `OrthogonalCell` lists the arguments."""

    retraction = "polar"


@keras.saving.register_keras_serializable(package="keras_ocrnn")
class ScoRNNCell(OrthogonalCell):
    """The scaled Cayley cell, W = (I + Ω)⁻¹ (I − Ω) D. `OrthogonalCell` lists the arguments."""

    retraction = "cayley"
