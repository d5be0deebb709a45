"""Model files: a zip archive of one JSON document and the `.npy` arrays that it names."""

import json
import os
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lowdim._core.estimator import FORMAT_VERSION, Estimator
from lowdim._core.memory import require_memory
from lowdim.io.atomic import atomic_write
from lowdim.io.models.codec import Decoder, Encoder, MissingFunctionError, is_lowdim_estimator
from lowdim.io.models.migrations import migrate_preprocessing
from lowdim.io.models.preprocessing import PREPROCESSING_FIELD
from lowdim.io.tables.preprocessing import PreprocessingState

_FORMAT_NAME = "lowdim model"
_DOCUMENT_NAME = "model.json"
# An upper estimate for a parsed value, its decoded copy and its entry in a list or dict. A higher
# value rejects files that would fit; a lower one admits documents that exhaust the memory.
_BYTES_PER_JSON_VALUE = 128


def save(model: Estimator, path: str | os.PathLike[str]) -> None:
    """Write any of lowdim's estimators to one file, which later releases can read.

    The write is atomic. The file contains the training rows if the model does. An existing file
    keeps its permissions; one that is read-only or not a regular file raises `OSError`.
    """
    write_model(model, Path(path))


def load(path: str | os.PathLike[str], **functions: Any) -> Any:
    """Read a model that `save` wrote. No code from the file is executed.

    A user-defined function is not stored, so pass it again under its parameter's name, as in
    `load(path, metric=my_metric)`.
    """
    return read_model(Path(path), functions)[0]


def write_model(
    model: Estimator, path: Path, preprocessing: PreprocessingState | None = None
) -> None:
    """Save a model with the `preprocessing` that converted a table's columns to its input."""
    if not is_lowdim_estimator(model):
        raise TypeError(
            f"lowdim.save stores lowdim's estimators, not a {type(model).__qualname__}."
        )
    preprocessing_state = preprocessing and PREPROCESSING_FIELD.dump(preprocessing)
    with atomic_write(path) as file, zipfile.ZipFile(file, "w") as archive:
        encoder = Encoder(archive)
        document = {
            "format": _FORMAT_NAME,
            "version": FORMAT_VERSION,
            "model": encoder.encode(model),
            "preprocessing": encoder.encode(preprocessing_state),
        }
        member = zipfile.ZipInfo(_DOCUMENT_NAME)
        archive.writestr(member, json.dumps(document), zipfile.ZIP_DEFLATED)


def read_model(
    path: Path, functions: Mapping[str, Any]
) -> tuple[Estimator, PreprocessingState | None]:
    """Return a saved model and its preprocessing. `functions` is as for `load`."""
    with path.open("rb") as file:
        try:
            archive = zipfile.ZipFile(file)
            document = _read_document(archive, path)
            version = {_FORMAT_NAME: int(document["version"])}[document["format"]]
        except MemoryError:
            raise
        except Exception as error:
            raise ValueError(f"{path} is not a lowdim model file, or it is truncated.") from error
        if version > FORMAT_VERSION:
            raise ValueError(
                f"{path} has format version {version}, and this lowdim reads up to "
                f"{FORMAT_VERSION}. Upgrade lowdim."
            )
        try:
            decoder = Decoder(archive, functions)
            model = decoder.decode_estimator(*document["model"]["estimator"])
            preprocessing = _decode_preprocessing(document, version, decoder)
        except MissingFunctionError, MemoryError, ImportError:
            raise
        except Exception as error:
            raise ValueError(f"{path} is corrupt: {error}") from error
    for name, function in functions.items():
        if getattr(model, name, None) is not function:
            raise TypeError(f"The model has no user-defined function as {name}. Omit {name}.")
    return model, preprocessing


def _read_document(archive: zipfile.ZipFile, path: Path) -> Any:
    """Parse the JSON document, if it and the arrays that it names fit in memory, decompressed."""

    def require_bytes(size: int) -> None:
        require_memory(size, f"The model in {path}", "Fit a model to fewer rows.")

    def record_array_name(node: dict[str, Any]) -> dict[str, Any]:
        if node.keys() == {"array"}:
            array_names.append(str(node["array"]))
        return node

    array_names: list[str] = []
    member_sizes = {member.filename: member.file_size for member in archive.infolist()}
    text_size = 2 * member_sizes[_DOCUMENT_NAME]  # As bytes and as a string.
    require_bytes(text_size + sum(member_sizes.values()))
    with archive.open(_DOCUMENT_NAME) as member:
        text = member.read(member_sizes[_DOCUMENT_NAME])
    document_size = text_size + _BYTES_PER_JSON_VALUE * sum(map(text.count, b",[{"))
    require_bytes(document_size)
    document = json.loads(text, object_hook=record_array_name)
    require_bytes(document_size + sum(member_sizes.get(name, 0) for name in array_names))
    return document


def _decode_preprocessing(
    document: dict[str, Any], version: int, decoder: Decoder
) -> PreprocessingState | None:
    state = decoder.decode(document["preparation" if version == 1 else "preprocessing"])
    if state is None:
        return None
    if version == 1:
        state = migrate_preprocessing(state)
    PREPROCESSING_FIELD.validate(state, "preprocessing", {})
    return PREPROCESSING_FIELD.load(state)
