"""Splits that keep each person, or each photograph, on one side."""

import re
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.model_selection import StratifiedGroupKFold


def folds(groups: Any, count: int, labels: Any = None, seed: int = 0) -> np.ndarray:
    """The fold, 0 to `count` − 1, of each item. All items of a group share one.

    With `labels` the groups are shuffled and the classes balanced. Without, they are dealt out in sorted order.
    """
    names, index = np.unique(groups, return_inverse=True)
    if not 2 <= count <= len(names):
        raise ValueError(f"Expected from 2 folds to one for each of the {len(names)} people. Received: folds={count}")
    if labels is None:
        return index % count
    found = np.empty(len(index), int)
    for number, (_, held) in enumerate(
        StratifiedGroupKFold(count, shuffle=True, random_state=seed).split(index, labels, index)
    ):
        found[held] = number
    return found


def hold_out(groups: Any, share: float, seed: int = 0) -> np.ndarray:
    """Marks the items of a random `share` of the groups, rounded up."""
    names = np.unique(groups)
    return np.isin(groups, np.random.default_rng(seed).permutation(names)[: int(np.ceil(share * len(names)))])


def person_of(path: Path, pattern: str | None = None) -> str:
    """Whose recording a file is.

    That is the match of `pattern` in its path, or the match's first group. By default it is the file's
    name up to the first underscore, without a number for the night or session.
    """
    if not pattern:
        stem = re.sub(r"[-. ]?(night|ses|session)[-. ]?\d+.*", "", path.stem.split("_")[0], flags=re.IGNORECASE)
        return stem.lower() or path.parent.name
    try:
        match = re.search(pattern, path.as_posix())
    except re.error as error:
        raise ValueError(f"The pattern {pattern!r} is no regular expression: {error}") from error
    if not match:
        raise ValueError(f"The pattern {pattern!r} matches nothing in {path}.")
    return match[min(match.re.groups, 1)]
