"""`RotationStack`, against NumPy and against the same network made of separate layers."""

import tracemalloc

import keras
import numpy as np
import pytest
from helpers import array, assert_close, finite_differences, gradients, rotation_step, stirred
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import layers, ops

import keras_ocrnn as ko


@pytest.fixture
def x(rng):
    return rng.normal(1, 2, size=(4, 19, 3)).astype("float32")


@pytest.fixture
def mask(rng):
    mask = rng.random((4, 19)) < 0.6
    mask[0, 11:], mask[1, :3], mask[2], mask[3] = False, False, True, False
    return mask


def used(x, units=6, **options):
    """A stack with no weight or statistic at its first value."""
    stack = ko.RotationStack(units, **{"dropout": 0} | options)
    stack.build(x.shape)
    stirred(stack, 0.05)(x[::-1, ::-1] * 0.8 + 0.3, training=True)
    return stack


def reference(stack, x, mask, training, kernel=None, shifts=None):
    """Every output, as docs/maths.md gives it."""
    kernel = array(stack.kernel) if kernel is None else kernel
    shifts = array(stack.shifts) if shifts is None else shifts
    origin, (means, variances, _), n = array(stack.origin), array(stack.statistics), stack.units
    sequences = np.count_nonzero(mask.any(1))

    def normalised(values, channels, prior):
        share = sequences / (sequences + prior) * training
        mean = share * values[mask].mean(0) + (1 - share) * means[channels]
        variance = share * np.mean((values[mask] - mean) ** 2, 0)
        variance += (1 - share) * (variances[channels] + (means[channels] - mean) ** 2)
        return (values - mean) / np.sqrt(variance)

    channels = slice(0, x.shape[2])
    values = normalised(np.asarray(x, float), channels, 100)
    for block, (planes, gain, offset) in enumerate(shifts):
        time_constants = 1 / (np.logaddexp(0, -origin[block, 0] - 5 * planes[: n // 2]) + 1 / stack.memory)
        angles = origin[block, 1] + np.minimum(3, 90 * np.exp(-origin[block, 0])) * planes[n // 2 :]
        step, h, states = (
            rotation_step(kernel[channels], 0, time_constants.repeat(2), angles),
            np.zeros((len(x), n)),
            [],
        )
        for t in range(x.shape[1]):
            states.append(h := np.where(mask[:, t, None], step(values[:, t], h), h))
        channels = slice(channels.stop, channels.stop + n)
        z = normalised(np.stack(states, 1), channels, 4) * (1 + 5 * gain) + 5 * offset
        values = np.where((np.arange(n) % 4 > 1) & (block == 0), np.abs(z), np.maximum(z, 0))
    return 1.5 * values * mask[..., None]


def pooled(outputs, mask):
    return outputs.sum(1) / np.maximum(mask.sum(1, keepdims=True), 1)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(("sequences", "depth"), [(False, 3), (True, 3), (False, 1)])
def test_outputs_match_numpy(sequences, depth, training, path, x, mask):
    for live in None, mask:
        stack, steps = used(x, depth=depth, return_sequences=sequences), mask | (live is None)
        expected = reference(stack, x, steps, training)
        assert_close(stack(x, mask=live, training=training), expected if sequences else pooled(expected, steps))


@pytest.mark.parametrize(("sequences", "training"), [(False, True), (True, True), (False, False)])
def test_gradients_match_finite_differences(sequences, training, path, x, mask, rng):
    stack, x, mask = used(x, 4, depth=2, return_sequences=sequences), x[:, :6], mask[:, :6]
    weights = rng.normal(size=(4, 6, 4) if sequences else (4, 4)).astype("float32")

    def loss(x, kernel, shifts):
        outputs = reference(stack, x, mask, training, kernel, shifts)
        return np.sum((outputs if sequences else pooled(outputs, mask)) * weights)

    point = [array(value) for value in (x, stack.kernel, stack.shifts)]
    expected = [finite_differences(lambda v, i=i: loss(*point[:i], v, *point[i + 1 :]), point[i]) for i in range(3)]
    assert_close(
        gradients(stack, lambda f, x: ops.sum(ops.multiply(f(x, mask=mask, training=training), weights)), x),
        expected,
        2e-4,
    )


@pytest.mark.parametrize("rate", [0.15, 0.4])
def test_the_noise_has_the_mean_and_the_variance_of_dropout(rate, monkeypatch):
    stack, batches = ko.RotationStack(100, dropout=rate, seed=0), []
    stack.build((None, 1, 1))
    monkeypatch.setattr(stack, "run", lambda batch, training: batches.append(batch) or (batch.x, None))
    for training in True, True, False:
        stack(np.ones((500, 1, 1), "float32"), training=training)
    first, second = (array(batch.dropout_masks) for batch in batches[:2])
    dropped = array(layers.Dropout(rate, seed=0)(np.ones(first.shape, "float32"), training=True))
    assert [first.mean(), first.var()] == pytest.approx([dropped.mean(), dropped.var()], 0.05)
    assert first.min() > 0
    assert not np.array_equal(first, second)
    assert batches[2].dropout_masks is None


def test_a_first_batch_goes_as_through_keras_s_own_normalisation(path, x):
    stack = ko.RotationStack(2, depth=2, dropout=0)
    found = stack(x, training=True)
    parts = [layers.BatchNormalization(epsilon=1e-12)]
    for kernel in np.split(array(stack.kernel), [3]):
        rotations = ko.RotationRNN(2, return_sequences=True, kernel_initializer=keras.initializers.Constant(kernel))
        parts += [rotations, layers.BatchNormalization(epsilon=1e-12), layers.ReLU()]
    assert_close(found, 1.5 * keras.Sequential([*parts, layers.GlobalAveragePooling1D()])(x, training=True), 1e-4)
    # One batch is enough for the running statistics.
    assert_close(stack(x), found, 1e-4)


@pytest.mark.tensorflow
@settings(max_examples=20)
@given(
    st.tuples(st.integers(2, 5), st.integers(5, 200), st.integers(1, 20), st.integers(1, 12)),
    st.fixed_dictionaries({"return_sequences": st.booleans(), "depth": st.integers(1, 4)}),
    st.booleans(),
)
def test_the_two_paths_agree_with_dropout(sizes, options, masked):
    rng, (rows, length, features, planes) = np.random.default_rng(0), sizes
    x = rng.normal(size=(rows, length, features)).astype("float32")
    mask = rng.random((rows, length)) < np.linspace(1.2, -0.5, length) if masked else None

    def results(path):
        keras.utils.set_random_seed(0)
        stack = used(x, 2 * planes, dropout=0.2, **options)
        with ko.use_path(path):
            found = gradients(stack, lambda f, x: ops.sum(f(x, mask=mask, training=True) ** 2), x)
            return [*found, array(stack.statistics), stack(x, mask=mask)]

    assert_close(results("auto"), results("portable"), 2e-3)


@pytest.mark.tensorflow
def test_threads_and_groups_change_nothing(rng):
    x = rng.normal(size=(13, 900, 3)).astype("float32")
    stack = used(x, 44, depth=2)
    statistics = array(stack.statistics)

    def results(path):
        stack.statistics.assign(statistics)
        with ko.use_path(path):
            return [stack(x), *gradients(stack, lambda f, x: ops.sum(f(x, training=True) ** 2), x)[1:]]

    assert_close(results("auto"), results("portable"), 1e-3)


@pytest.mark.tensorflow
def test_memory_is_in_proportion_to_the_length(x):
    import tensorflow as tf

    from keras_ocrnn.native import recycling

    stack, x = used(x, 16), np.ones((1, 100_000, 3), "float32")
    one_block = x.shape[1] * 16 * 4

    def peak(work):
        work()
        recycling._spare.clear()
        tracemalloc.start()
        work()
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    assert peak(lambda: stack(x)) < one_block / 4
    # Eager mode copies the three blocks' states once.
    assert one_block < peak(lambda: gradients(stack, lambda f, x: ops.sum(f(x, training=True)), x)) < 8 * one_block
    graph = tf.function(stack).get_concrete_function(x).graph
    assert max(out.shape.num_elements() or 0 for op in graph.get_operations() for out in op.outputs) * 4 < 2 * one_block


def test_padding_changes_neither_the_output_nor_the_statistics(path, x):
    padded, mask = np.pad(x, [(0, 0), (3, 110), (0, 0)], constant_values=np.nan), np.zeros((4, 132), bool)
    mask[:, 3:22] = True
    results = []
    for inputs, live in (x, None), (padded, mask):
        keras.utils.set_random_seed(0)
        stack = used(x)
        results.append([stack(inputs, mask=live, training=True), array(stack.statistics), stack(inputs, mask=live)])
    assert_close(*results, 1e-4)


def test_a_batch_with_no_live_step_leaves_the_statistics_alone(path, x):
    stack = used(x)
    before = array(stack.statistics)
    assert not array(stack(x, mask=np.zeros((4, 19), bool), training=True)).any()
    assert_close(stack.statistics, before, 0)


def test_a_mask_passes_through_only_with_sequences(x, mask):
    for sequences in True, False:
        output = ko.RotationStack(4, return_sequences=sequences)(layers.Masking()(x * mask[..., None]))
        assert np.array_equal(getattr(output, "_keras_mask", None), mask if sequences else None)


def test_a_frozen_stack_keeps_its_statistics(path, x):
    stack = used(x)
    stack.trainable, before = False, array(stack.statistics)
    assert_close(stack(x, training=True), stack(x))
    assert_close(stack.statistics, before, 0)


@pytest.mark.parametrize(("scale", "offset"), [(1e-13, 0), (3e4, 0), (1, 1013)])
def test_the_input_may_come_in_any_units(scale, offset, path, x):
    x[..., 2] = 0.7  # A sensor that is stuck.
    outputs = []
    for inputs in x, x * np.float32([scale, 1, scale]) + np.float32(offset):
        keras.utils.set_random_seed(0)
        stack = ko.RotationStack(6, dropout=0)
        outputs.append([stack(inputs, training=True), stack(inputs[:2], training=True), stack(inputs)])
    assert_close(*outputs, 1e-3)


@pytest.mark.parametrize("batch_size", [1, 32])
def test_fit_tells_loud_from_quiet_at_any_batch_size(batch_size, rng):
    y = rng.integers(2, size=16 * batch_size + 400)
    x = rng.normal(size=(len(y), 40, 1)) * (1 + 2 * y[:, None, None])
    model = keras.Sequential([keras.Input((40, 1)), ko.RotationStack(16, depth=2), layers.Dense(2)])
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    model.fit(x[96:], y[96:], batch_size, epochs=1 if batch_size == 1 else 8, verbose=0)
    assert np.mean(model.predict(x[:96], verbose=0).argmax(1) == y[:96]) > 0.95


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_mixed_precision_rounds_only_the_output(policy, path, x, mask):
    stack = used(x + 1000, dtype=policy)
    found = stack(x + 1000, mask=mask)
    assert keras.backend.standardize_dtype(found.dtype) == policy.removeprefix("mixed_")
    assert_close(ops.cast(found, "float32"), pooled(reference(stack, x + 1000, mask, False), mask), 2**-8)


def test_training_resumes_from_a_saved_file(x, tmp_path):
    model = keras.Sequential([keras.Input((19, 3)), ko.RotationStack(6, 2, memory=70, kernel_regularizer="l2")])
    model.compile("adam", "mse")
    model.fit(x, np.ones((4, 6)), verbose=0)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    for one in model, loaded:
        one.fit(x, np.ones((4, 6)), epochs=2, shuffle=False, verbose=0)
    assert_close(loaded.weights, model.weights)


@pytest.mark.tensorflow
def test_it_trains_on_two_devices(two_devices, x):
    with two_devices.scope():
        model = keras.Sequential([keras.Input((19, 3)), ko.RotationStack(6, 2)])
        model.compile("adam", "mse")
    losses = model.fit(x, np.ones((4, 6)), epochs=20, verbose=0).history["loss"]
    assert losses[-1] < losses[0]
    assert_close(model.layers[0].statistics[0, :3], x.mean((0, 1)))


def test_bad_shapes_are_named(path, x):
    stack = used(x)
    for arguments, message in [
        ({"sequences": x[..., :2]}, r"`sequences` to have shape \(None, None, 3\)"),
        ({"sequences": x[:, :0]}, "at least one time step"),
        ({"sequences": x[:, 0]}, "expected ndim=3"),
        ({"sequences": x, "mask": np.ones((4, 6), bool)}, r"`mask` to have shape \(4, 19\)"),
    ]:
        with pytest.raises(ValueError, match=message):
            stack(**arguments)
    with pytest.raises(ValueError, match="Argument `depth`"):
        ko.RotationStack(4, depth=0)
