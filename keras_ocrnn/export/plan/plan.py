"""The plan: each call of a model with its step and its timing."""

import functools
import math
import re
from collections.abc import Callable
from fractions import Fraction
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_ocrnn.export.frozen.layers import Freezer, has_products

# Importing these modules registers their rules.
from keras_ocrnn.export.plan import cepstra, neighbours, recurrences, summaries, unknown  # noqa: F401
from keras_ocrnn.export.plan.folding import with_heads_before_means
from keras_ocrnn.export.plan.graph import Arguments, Call, Graph, Signal, Wire
from keras_ocrnn.export.plan.rules import Request, rule_for
from keras_ocrnn.export.plan.steps import Site, Step
from keras_ocrnn.export.plan.tick import Ledger, Tick
from keras_ocrnn.export.plan.timing import Clock, Latest, Timing
from keras_ocrnn.export.report import ExportError, Tensors, relative_error
from keras_ocrnn.export.source import Source
from keras_ocrnn.rnn.traversal import all_layers

MAX_STEPS_PER_CALL = 2**16


class Node(NamedTuple):
    site: Site
    step: Step | None = None  # `None` for a call that gets no sequence, and so runs whole.
    clock: Clock | None = None  # That of its sequences, once the earlier ones have waited for the latest.


def _scope(number: int) -> str:
    return f"ocrnn{number}call"


def call_number(name: str) -> int | None:
    """That of the node which made the tensor with this name, or keeps the state with this key."""
    found = re.search(r"ocrnn(\d+)call", name)
    return int(found[1]) if found else None


def _is_block(layer: keras.Layer) -> bool:
    """Whether a layer has no rule, but holds layers that do."""
    return not rule_for(layer) and any(map(rule_for, all_layers(layer)[1:]))


def _common_clock(call: Call, step: Step, clocks: list[Clock]) -> Clock:
    if len({(clock.period, clock.length) for clock in clocks}) > 1:
        raise call.refusal("it joins sequences of different rates or lengths")
    latest = max(clocks, key=lambda clock: clock.lag)
    return latest if step.reads_padding else latest._replace(lag=max(latest.lag, 0))


class Plan:
    """A model as a list of steps, for a stream that arrives a few samples at a time.

    Args:
        source: The model.
        freezer: Makes the layers that the steps compute with.
        window: The number of input steps that a summary covers, if the user has chosen one.
        steps_per_call: Likewise, the number of input steps in a call.

    Attributes:
        nodes: In an order in which they can run.
        timings: That of each wire.
        hop: The fewest input steps that a call can take.
        steps: The number that it takes.
        lead: The number of slots at the start of the first call that are ignored, so that a later call ends
            just where an input of the model's length does.
        window: The window, if a step uses one.
    """

    def __init__(self, source: Source, freezer: Freezer, window: int | None, steps_per_call: int | None) -> None:
        self._source, self._freezer, data = source, freezer, source.data
        self.inputs = {name: Wire(tuple(spec.shape), spec.dtype.name) for name, spec in source.specs.items()}
        graph, outputs = Graph(_is_block), source.sample_outputs
        results = [Wire((None, *output.shape[1:]), output.dtype.name) for output in outputs.values()]
        results = graph.add(source.model, Arguments((source.structured(self.inputs),), {}), results)
        self._calls = with_heads_before_means(graph.calls, results)
        self.outputs = dict(zip(outputs, results, strict=True))
        self._samples = self._run_sample()

        fixed_length = source.specs[data.timed[0]].shape[1]
        self.window = window or fixed_length or (None if data.is_random else data.length)
        self._steps_by_call: dict[int, Step] = {}
        # The first schedule finds the rates, on which the nominal length and the lead of the second depend.
        self._schedule(fixed_length or 0, lead=0)
        self.hop = self._hop()
        self.steps = steps_per_call or self.hop
        if self.steps % self.hop or self.steps > MAX_STEPS_PER_CALL:
            raise ExportError(
                f"Argument `steps_per_call` must be a multiple of this model's hop, {self.hop}, and at most "
                f"{MAX_STEPS_PER_CALL:,}. Received: steps_per_call={self.steps}"
            )
        if not any(step.needs_window for step in self._steps_by_call.values()):
            self.window = None
        length = fixed_length or self.window or 0
        self.lead = -length % self.steps
        self._schedule(length, self.lead)

    def _schedule(self, length: int, lead: int) -> None:
        """Sets the timings for inputs of this length, or of any that differs from it by whole hops."""
        self._nominal_time = length + lead
        first = Clock(Fraction(1), lead, length, self.window)
        timed = self._source.data.timed
        self.timings: dict[Wire, Timing] = {w: first if name in timed else None for name, w in self.inputs.items()}
        self.nodes: list[Node] = []
        for number, call in enumerate(self._calls):
            self._schedule_call(number, call)

    def _schedule_call(self, number: int, call: Call) -> None:
        site = Site(call, self._freezer.frozen(call.layer), self._nominal_time)
        timings = [self.timings[wire] for wire in call.inputs]
        clocks = [timing for timing in timings if isinstance(timing, Clock)]
        latest = [timing for timing in timings if isinstance(timing, Latest)]
        if clocks and latest:
            raise call.refusal("it joins a sequence with a summary of it, which depends on later steps")
        if not clocks:
            self.nodes.append(Node(site))
            self.timings |= dict.fromkeys(call.outputs, Latest.joined(latest) if latest else None)
            return
        if number not in self._steps_by_call:
            self._steps_by_call[number] = self._step_for(call, [isinstance(timing, Clock) for timing in timings])
        step = self._steps_by_call[number]
        clock = _common_clock(call, step, clocks)
        self.nodes.append(Node(site, step, clock))
        self.timings.update(zip(call.outputs, step.timing(site, clock), strict=True))

    def _step_for(self, call: Call, timed: list[bool]) -> Step:
        input_name = next((name for name, wire in self.inputs.items() if wire is call.inputs[0]), None)
        samples = [self._samples[wire] for wire in call.inputs]
        request = Request(call, self._freezer, self._source, timed, samples, self.window, input_name)
        rule = rule_for(call.layer)
        step = (rule(request) if rule else None) or unknown.step_of(request)
        has_mask = isinstance(call.arguments.named.get("mask"), Wire)
        if step.has_one_input and timed != [True] * (1 + has_mask):
            raise call.refusal("it is given an initial state, or another tensor beside its sequence")
        return step

    def _hop(self) -> int:
        timings = [timing for timing in self.timings.values() if timing]
        return math.lcm(*((t.period if isinstance(t, Clock) else t.hop).numerator for t in timings))

    def output_timing(self, name: str) -> Timing:
        """Padding that nothing has read is handed over one step at a time."""
        timing = self.timings[self.outputs[name]]
        return timing._replace(lag=max(timing.lag, 0)) if isinstance(timing, Clock) else timing

    def delay(self) -> int:
        """The number of input steps by which the slowest output trails Keras."""
        timings = [timing for timing in map(self.output_timing, self.outputs) if timing]
        delays = (t.delay(self._nominal_time) if isinstance(t, Clock) else t.delay for t in timings)
        return math.ceil(max(delays, default=0))

    def _run(self, inputs: Tensors, evaluate: Callable[[int, list[Signal]], list[Signal]]) -> dict[Wire, Signal]:
        """`evaluate` takes the number of a call and its inputs."""
        signals = {wire: Signal(tf.convert_to_tensor(inputs[name])) for name, wire in self.inputs.items()}
        for number, call in enumerate(self._calls):
            with tf.name_scope(_scope(number)):
                results = evaluate(number, [signals[wire] for wire in call.inputs])
            signals.update(zip(call.outputs, results, strict=True))
        return signals

    def _run_sample(self) -> dict[Wire, Signal]:
        """Shows which wires have masks, and that the calls add up to the model."""
        calls = self._calls
        signals = self._run(self._source.sample, lambda i, inputs: calls[i].invoke(calls[i].layer, inputs))
        for name, expected in self._source.sample_outputs.items():
            if relative_error(np.asarray(signals[self.outputs[name]].values), expected) > 1e-4:
                raise ExportError(
                    f"The model's layers, called one by one, give another `{name}` than the model does. A nested "
                    "model or block is called with `training=True` or a mask of its own, or changes the mask. "
                    "Make its layers part of the outer model, or export with `streaming=False`."
                )
        return signals

    def advance(self, ledger: Ledger, inputs: Tensors) -> Tensors:
        """The outputs of one call. All sequences have a time axis."""
        target = self._freezer.target
        tick = functools.partial(Tick, ledger, target=target)

        def waited(name: str, signal: Signal, own: Timing, common: Timing) -> Signal:
            if isinstance(own, Clock) and isinstance(common, Clock):
                return tick(name, own, tf.identity).delayed(signal, common.lag - own.lag)
            return signal

        def evaluate(number: int, inputs: list[Signal]) -> list[Signal]:
            node, call = self.nodes[number], self._calls[number]
            if node.step is None or node.clock is None:
                return call.invoke(node.site.frozen, inputs)
            pairs = enumerate(zip(inputs, call.inputs, strict=True))
            inputs = [
                waited(f"{_scope(number)}/input {i}", signal, self.timings[wire], node.clock)
                for i, (signal, wire) in pairs
            ]
            fence = target.fence if has_products(call.layer) else tf.identity
            return node.step.advance(node.site, tick(_scope(number), node.clock, fence), inputs)

        signals = self._run(inputs, evaluate)
        return {
            name: waited(name, Signal(signals[wire].values), self.timings[wire], self.output_timing(name)).values
            for name, wire in self.outputs.items()
        }

    def reference(self, inputs: Tensors, time: int) -> Tensors:
        """What Keras's own layers make of whole sequences. Summaries cover what a stream has of them at `time`."""

        def evaluate(number: int, inputs: list[Signal]) -> list[Signal]:
            site, step, clock = self.nodes[number]
            if step is None or clock is None:
                return site.call.invoke(site.call.layer, inputs)
            return step.reference(site, clock, time, inputs)

        signals = self._run(inputs, evaluate)
        return {name: signals[wire].values for name, wire in self.outputs.items()}
