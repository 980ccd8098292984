"""A trained application as a folder: `model.keras`, and `settings.json` for what lies around the network."""

import contextlib
import dataclasses
import importlib
import json
import types
import typing
from pathlib import Path
from typing import Any, ClassVar, Self

import keras

from keras_ocrnn.files import PathLike, new_output, read_model

FORMAT = 1


@dataclasses.dataclass
class Stored:
    """The base of each application's trained model. A subclass's other fields are its settings."""

    application: ClassVar[str]
    model: keras.Model

    def save(self, folder: PathLike) -> None:
        """Writes a new folder."""
        settings = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)[1:]}
        with new_output(folder) as draft:
            draft.mkdir()
            self.model.save(draft / "model.keras")
            content = {"application": self.application, "format": FORMAT} | settings
            (draft / "settings.json").write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")

    @classmethod
    def load(cls, folder: PathLike) -> Self:
        """Reads a folder that `save` wrote. No code in it is run."""
        settings = _read_settings(Path(folder), cls.application)
        kinds = {field.name: field.type for field in dataclasses.fields(cls)[1:]}
        wrong = settings.keys() ^ kinds.keys() or [name for name in kinds if not _is_a(settings[name], kinds[name])]
        if wrong:
            raise ValueError(f"{Path(folder, 'settings.json')} has missing, unknown or wrong entries: {sorted(wrong)}")
        return cls(read_model(Path(folder, "model.keras")), **settings)


def _is_a(value: Any, kind: Any) -> bool:
    """Whether a value from JSON has the outer type of an annotation."""
    if isinstance(kind, types.UnionType):
        return any(_is_a(value, option) for option in typing.get_args(kind))
    return isinstance(value, int | float if kind is float else typing.get_origin(kind) or kind)


def read_network(path: Path) -> keras.Model:
    """The network in a `.keras` file, or in any application's folder."""
    folder = path if path.is_dir() else path.parent
    with contextlib.suppress(ValueError):
        _read_settings(folder, "cracks")
        importlib.import_module("keras_ocrnn.applications.cracks")  # Its layers need Spektral, so they load late.
    return read_model(path / "model.keras" if path.is_dir() else path)


def _read_settings(folder: Path, application: str) -> dict[str, Any]:
    try:
        settings = json.loads((folder / "settings.json").read_bytes())
        kind, version = settings.pop("application"), settings.pop("format")
    except (OSError, ValueError, KeyError, AttributeError, TypeError) as error:
        raise ValueError(
            f"{folder} is not a model folder as `ocrnn {application} train` writes it: it has no whole settings.json."
        ) from error
    if kind != application:
        raise ValueError(f"{folder} holds a model for `ocrnn {kind}`, and this is `ocrnn {application}`.")
    if version != FORMAT:
        raise ValueError(f"{folder} has format {version}, and this release reads format {FORMAT}. Upgrade keras-ocrnn.")
    return settings
