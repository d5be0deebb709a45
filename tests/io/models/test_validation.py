import io
import shutil

import numpy as np
import pytest
from saved_models import (
    ESTIMATOR_NAMES,
    SAMPLE_DIRECTORY,
    compute_output,
    read_members,
    replace_members,
)

import lowdim
from lowdim.io.models.validation import validate_state


def find_oldest_sample(name):
    return min(SAMPLE_DIRECTORY.glob(f"{name}-?.lowdim"))


def iter_corrupt_arrays(array):
    array = np.atleast_1d(array)
    yield from (array[:0], array[:-1], array[..., 1:], array[None], array.astype(bool))
    if array.dtype.kind == "i":
        yield from (np.full_like(array, value) for value in (0, -9, 10**6))


def iter_fields(state):
    """Yield each stored name with the dict that holds it, including those of nested records."""
    for name, value in list(state.items()):
        yield state, name
        if isinstance(value, dict) and name not in ("metric_kwds", "vocabulary_"):
            yield from iter_fields(value)


@pytest.mark.parametrize("name", ESTIMATOR_NAMES)
def test_corrupt_array_is_rejected_or_does_not_break_the_model(name, tmp_path):
    sample, path, messages = find_oldest_sample(name), tmp_path / "model", []
    expected_count = len(compute_output(lowdim.load(sample)))
    for member_name, content in read_members(sample).items():
        if not member_name.endswith(".npy"):
            continue
        for array in iter_corrupt_arrays(np.load(io.BytesIO(content))):
            np.save(buffer := io.BytesIO(), array)
            shutil.copyfile(sample, path)
            replace_members(path, {member_name: buffer.getvalue()})
            try:
                model = lowdim.load(path)
            except ValueError as error:
                messages.append(str(error))
            else:
                assert len(compute_output(model)) == expected_count
    assert messages
    assert all("is corrupt" in message for message in messages)


@pytest.mark.parametrize("name", ESTIMATOR_NAMES)
def test_every_field_rejects_a_value_of_the_wrong_type(name):
    model = lowdim.load(find_oldest_sample(name))
    state = model.__getstate__()
    for record, field_name in iter_fields(state["fitted"]):
        valid_value, record[field_name] = record[field_name], ("wrong", "type")
        with pytest.raises(ValueError, match=field_name):
            validate_state(type(model), state)
        record[field_name] = valid_value


@pytest.mark.parametrize(
    ("name", "field_name"), [("UMAP", "graph_options"), ("PCA", "is_mean_negligible")]
)
def test_missing_field_is_rejected(name, field_name):
    model = lowdim.load(find_oldest_sample(name))
    state = model.__getstate__()
    del state["fitted"][field_name]
    with pytest.raises(ValueError, match=f"{field_name} must be present"):
        validate_state(type(model), state)


@pytest.mark.parametrize("section", ["parameters", "fitted", "extra_attributes"])
def test_private_attribute_is_rejected_in_every_section(section):
    state = lowdim.load(find_oldest_sample("UMAP")).__getstate__()
    state[section]["_negative_samples"] = np.array([10**6])
    with pytest.raises(ValueError, match="_negative_samples"):
        validate_state(lowdim.UMAP, state)
