"""Whether a layer lets `jit_compile="auto"` turn XLA on.

On TensorFlow, Keras turns it on whenever the machine has a GPU, even a hidden one. XLA then compiles for seconds
at each new sequence length.
"""

import keras


class TakesAnyLength(keras.layers.Layer):
    """Allows that only for a GPU in use, and a length that `keras.Input` fixes. `jit_compile=True` is always obeyed.

    Attributes:
        has_a_say: Off for a layer inside another that decides for both.
    """

    has_a_say = True

    @property
    def supports_jit(self) -> bool:
        if not self._allows_jit or not self.has_a_say or keras.config.backend() != "tensorflow":
            return self._allows_jit
        from keras_ocrnn.native.backends import tensorflow_place

        return tensorflow_place.xla_was_asked_for() or (self._has_fixed_length() and not tensorflow_place.on_cpu())

    @supports_jit.setter
    def supports_jit(self, allowed: bool) -> None:
        self._allows_jit = allowed

    def _has_fixed_length(self) -> bool:
        """A layer has no `input` unless it is called on symbolic tensors itself."""
        return hasattr(self, "input") and keras.tree.flatten(self.input)[0].shape[1] is not None
