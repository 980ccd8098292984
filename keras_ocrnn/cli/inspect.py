"""Print how orthogonal each recurrent matrix of a .keras model is, and draw its pseudospectrum."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=run)
    parser.add_argument("model", type=Path, help="a .keras file, or an application's model folder")
    parser.add_argument("--plot", type=Path, help="a picture to write: .png, .svg or .pdf")
    parser.add_argument(
        "--data", type=Path, help="a .npy file of input; its first 32 sequences give the gradient over time"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace an existing picture")


def _print_numbers(title: str, numbers: dict[str, float]) -> None:
    print(title)
    for name, value in numbers.items():
        print(f"  {name.replace('_', ' '):{max(map(len, numbers)) + 1}} {value:.6g}")


def run(options: argparse.Namespace) -> None:
    from keras_ocrnn import diagnostics
    from keras_ocrnn.applications.store import read_network
    from keras_ocrnn.diagnostics import plots
    from keras_ocrnn.files import new_output, read_arrays
    from keras_ocrnn.rnn.traversal import find_cells, find_stacks

    model = read_network(options.model)
    cells, stacks = find_cells(model), find_stacks(model)
    if not cells and not stacks:
        raise ValueError(f"{options.model} has no orthogonal layer.")
    if options.plot and not cells and not options.data:
        raise ValueError("Of a `RotationStack`, `--plot` draws only the gradient over time, which needs `--data`.")
    titles = [
        f"cell {index}: {type(cell).__name__}({cell.units}), {getattr(cell, 'update', 'exact')}"
        for index, cell in enumerate(cells)
    ]
    for title, cell in zip(titles, cells, strict=True):
        _print_numbers(title, diagnostics.summary(cell))
    for index, stack in enumerate(stacks):
        _print_numbers(f"stack {index}: RotationStack({stack.units}, {stack.depth})", diagnostics.time_scales(stack))
    norms = None
    if options.data:
        x = read_arrays(options.data)
        if isinstance(x, dict):
            raise ValueError(f"Expected one array in {options.data}, and found {sorted(x)}.")
        norms = diagnostics.gradient_norms(model, x[:32])
        print(f"gradient norm: {norms[0]:.3g} at the first step, {norms[-1]:.3g} at the last")
    if options.plot:
        with new_output(options.plot, options.overwrite) as draft:
            count = len(cells) + (norms is not None)
            panels = plots.new_figure(5.2 * count, 4.4).subplots(1, count, squeeze=False)[0]
            for axes, title, cell in zip(panels, titles, cells, strict=False):
                plots.plot_pseudospectrum(cell, axes)
                axes.set_title(title)
            if norms is not None:
                plots.plot_gradient_norms(norms, panels[-1])
            panels[0].figure.savefig(draft, format=options.plot.suffix[1:] or "png")
