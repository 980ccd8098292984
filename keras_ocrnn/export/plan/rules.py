"""Which step each type of layer becomes."""

from collections.abc import Callable
from typing import NamedTuple

import keras

from keras_ocrnn.export.frozen.layers import Freezer
from keras_ocrnn.export.plan.graph import Call, Signal
from keras_ocrnn.export.plan.steps import Step
from keras_ocrnn.export.source import Source
from keras_ocrnn.native.tensor import Shape


class Request(NamedTuple):
    """What the package's own rules are given."""

    call: Call
    freezer: Freezer
    source: Source
    timed: list[bool]  # For each input, whether it is a sequence.
    samples: list[Signal]  # Each input, for a small batch.
    window: int | None
    input_name: str | None  # If the first input is one of the model's own.

    @property
    def layer(self) -> keras.Layer:
        """The frozen copy."""
        return self.freezer.frozen(self.call.layer)


# A rule that returns `None` leaves the layer to be judged by its operations.
type Rule = Callable[[Request], Step | None]

_RULES: dict[type, Rule] = {}


def built_in(*layer_classes: type) -> Callable[[Rule], Rule]:
    """Registers one of the package's rules."""

    def register(rule: Rule) -> Rule:
        for layer_class in layer_classes:
            _RULES.setdefault(layer_class, rule)  # The user's may have come first.
        return rule

    return register


def register_rule[UserRule: Callable[[keras.Layer, Shape], Step]](layer_class: type) -> Callable[[UserRule], UserRule]:
    """Tells streaming exports what a layer of your own does along time. The export checks it against the layer.

    Args:
        layer_class: The layer's class. The rule also serves subclasses that keep its `call`.

    Returns:
        A decorator for a function that takes a copy of the layer and the shape of its input, and returns a
        `PerStep`, `Sliding`, `Recurrent` or `Windowed`.

    Example:

    ```python
    @ko.export.register_rule(WeeklyDifference)
    def weekly_difference(layer, input_shape):
        return ko.export.Sliding(lambda x: x[:, 168:] - x[:, :-168], span=169, padding=(168, 0))
    ```
    """
    if not (isinstance(layer_class, type) and issubclass(layer_class, keras.Layer)):
        raise TypeError(f"Argument `layer_class` must be a class of Keras layers. Received: {layer_class!r}")

    def register(function: UserRule) -> UserRule:
        def rule(request: Request) -> Step:
            step = function(request.layer, request.call.inputs[0].shape)
            if not isinstance(step, Step):
                raise request.call.refusal(f"its rule must return one of the kinds of step, and returned {step!r}")
            step.caveat = f"Check the rule that is registered for `{layer_class.__name__}`."
            return step

        _RULES[layer_class] = rule
        return function

    return register


def rule_for(layer: keras.Operation) -> Rule | None:
    """The rule of the layer's class or of a base class, unless a class between them has changed `call`."""
    for layer_class in type(layer).__mro__:
        if layer_class in _RULES:
            return _RULES[layer_class]
        if "call" in vars(layer_class):
            break
    return None
