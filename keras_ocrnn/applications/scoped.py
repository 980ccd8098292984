"""Changes to the process's global state that last for one block."""

import contextlib
import random
import threading
import warnings
from collections.abc import Iterator

# Two threads that each put back what they found would leave one of the changes in place.
_seeding, _filtering = threading.RLock(), threading.RLock()


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Makes the layers that are made inside repeatable. Keras draws their seeds from Python's generator."""
    with _seeding:
        state = random.getstate()
        random.seed(int(seed))
        try:
            yield
        finally:
            random.setstate(state)


@contextlib.contextmanager
def ignoring(category: type[Warning] = Warning, module: str = "") -> Iterator[None]:
    """Hides the warnings that match, as `warnings.filterwarnings` reads these arguments."""
    with _filtering, warnings.catch_warnings():
        warnings.filterwarnings("ignore", category=category, module=module)
        yield
