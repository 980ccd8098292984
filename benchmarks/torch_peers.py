"""The two PyTorch ways to an orthogonal RNN. Both skip the mask, which only saves them time."""

import geotorch
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize

torch.set_flush_denormal(True)


class GeotorchRNN(nn.Module):
    """modReLU over a geotorch matrix, with the input projected once for all steps."""

    def __init__(self, features, units, trivialization):
        super().__init__()
        self.input, self.recurrent = nn.Linear(features, units, bias=False), nn.Linear(units, units, bias=False)
        self.bias = nn.Parameter(torch.zeros(units))
        geotorch.orthogonal(self.recurrent, "weight", triv=trivialization)

    def forward(self, x):
        matrix, h, outputs = self.recurrent.weight.T, x.new_zeros(len(x), len(self.bias)), []
        for driven in self.input(x.transpose(0, 1)).unbind():
            z = torch.addmm(driven, h, matrix)
            h = torch.sign(z.detach()) * torch.relu(z.abs() + self.bias)
            outputs.append(h)
        return outputs


class OrthogonalRNN(nn.Module):
    """PyTorch's own `nn.RNN` under its own `orthogonal` parametrisation."""

    def __init__(self, features, units, trivialization):
        super().__init__()
        self.rnn = nn.RNN(features, units)
        parametrizations.orthogonal(self.rnn, "weight_hh_l0", trivialization, use_trivialization=False)

    def forward(self, x):
        return self.rnn(x.transpose(0, 1))[0]


class InTheirLoop(nn.Module):
    """A Keras layer on the torch backend, to train as the peers do and without Keras's `fit`."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(x).transpose(0, 1) if self.layer.return_sequences else [self.layer(x)]


def trainer(rnn, units, x, y, sequences):
    """A function that takes some Adam steps on one batch."""
    head, x, y = nn.Linear(units, 1), torch.from_numpy(x), torch.from_numpy(y)
    optimizer = torch.optim.Adam([*rnn.parameters(), *head.parameters()], fused=True)

    def run(steps, tick):
        for _ in range(steps):
            tick()
            optimizer.zero_grad()
            with parametrize.cached():
                outputs = rnn(x)
            if sequences:
                prediction = head(torch.stack(outputs) if isinstance(outputs, list) else outputs).transpose(0, 1)
            else:
                prediction = head(outputs[-1])
            nn.functional.mse_loss(prediction, y).backward()
            optimizer.step()

    return run


def trainers(x, y, units, sequences):
    """By (peer, setting)."""
    peers = {("geotorch", name): GeotorchRNN(x.shape[2], units, name) for name in ("expm", "cayley")}
    peers |= {("nn.RNN", name): OrthogonalRNN(x.shape[2], units, name) for name in ("matrix_exp", "cayley")}
    return {key: trainer(rnn, units, x, y, sequences) for key, rnn in peers.items()}
