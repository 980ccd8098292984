"""Wall-clock time to 99% recall on copying, T = 1,000, n = 190, beside geotorch. Needs the `peers` extra."""

import time

import keras
import numpy as np
import torch
from common import print_header, print_row
from torch_peers import GeotorchRNN

import keras_ocrnn as ko

UNITS, DELAY, BATCH, ROUND = 190, 1000, 32, 50


def ours(layer):
    recurrence = layer(UNITS, return_sequences=True, memory="lossless")  # The function that the peer has.
    model = keras.Sequential([keras.Input((None, 10)), recurrence, keras.layers.Dense(9)])
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))

    def train(x, y):
        for rows in np.split(np.arange(len(x)), ROUND):
            model.train_on_batch(x[rows], y[rows])

    return train, model.predict_on_batch


def geotorch_peer(rate):
    """expRNN's recipe for this task: planes at uniform angles, and RMSprop ten times slower on W."""
    rnn, head = GeotorchRNN(10, UNITS, "expm"), torch.nn.Linear(UNITS, 9)
    skew = torch.diag(torch.empty(UNITS - 1).uniform_(-np.pi, np.pi) * (torch.arange(UNITS - 1) % 2 == 0), 1)
    rnn.recurrent.weight = torch.matrix_exp(skew - skew.T)
    torch.nn.init.xavier_uniform_(rnn.input.weight)
    groups = [
        {"params": rnn.recurrent.parameters(), "lr": rate / 10},
        {"params": [rnn.bias, rnn.input.weight, *head.parameters()]},
    ]
    optimizer = torch.optim.RMSprop(groups, lr=rate)

    def logits(x):
        return head(torch.stack(rnn(torch.from_numpy(x)))).transpose(0, 1)

    def train(x, y):
        for rows in np.split(np.arange(len(x)), ROUND):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(
                logits(x[rows]).flatten(0, 1), torch.from_numpy(y[rows]).long().flatten()
            ).backward()
            optimizer.step()

    return train, torch.no_grad()(lambda x: logits(x).numpy())


def time_to_recall(train, predict):
    """Seconds of training, tracing included; making the data and validating are left out."""
    (x, y), seconds = ko.tasks.copying(128, DELAY, seed=10**6), 0.0
    for index in range(4000 // ROUND):
        batch, start = ko.tasks.copying(ROUND * BATCH, DELAY, seed=index), time.perf_counter()
        train(*batch)
        seconds += time.perf_counter() - start
        if np.mean((predict(x).argmax(2) == y)[y > 0]) >= 0.99:
            return (index + 1) * ROUND, seconds
    return "not in 4,000", seconds


if __name__ == "__main__":
    print_header("layer", "steps to 99% recall", "seconds")
    for layer in ko.OrRNN, ko.PdRNN, ko.ScoRNN:
        keras.utils.set_random_seed(0)
        print_row(layer.__name__, *time_to_recall(*ours(layer)))
    torch.manual_seed(0)
    print_row("geotorch", *time_to_recall(*geotorch_peer(1e-3)))
