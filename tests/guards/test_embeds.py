import base64
import io
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch

from selfright.contract.errors import Code, Refusal
from selfright.engine.device.tensors import to_tensor
from selfright.guards.images import embeds
from selfright.guards.images.embeds import read_embeds

PARAM = "messages[0].content[0].image_embeds"
FEATURES = torch.arange(24.0).reshape(4, 6)


def encoded(data):
    return base64.b64encode(data).decode()


def by_torch(value):
    file = io.BytesIO()
    torch.save(value, file)
    return encoded(file.getvalue())


def by_safetensors(tensor):
    return encoded(safetensors.torch.save({"any name": tensor}))


def by_numpy(tensor):
    file = io.BytesIO()
    np.save(file, np.asarray(tensor))
    return encoded(file.getvalue())


def complaint(value, param=PARAM):
    with pytest.raises(Refusal) as caught:
        read_embeds(value, PARAM)
    problem = caught.value.problem
    assert (problem.code, problem.param) == (Code.INVALID_IMAGE, param)
    return problem.message


@pytest.mark.parametrize("write", [by_torch, by_safetensors, by_numpy])
def test_each_file_format(write):
    array, grid = read_embeds(write(FEATURES), PARAM)
    assert torch.equal(to_tensor(array), FEATURES)
    assert grid is None


@pytest.mark.parametrize(
    ("tensor", "dtype"),
    [
        (FEATURES.bfloat16(), "bfloat16"),
        (FEATURES.half()[None], "float16"),
        (FEATURES.double(), "float32"),
        (FEATURES.T[1::2], "float32"),
        (FEATURES[:1, 2], "float32"),
        (torch.nn.Parameter(FEATURES), "float32"),
    ],
)
def test_dtypes_and_views_keep_their_values(tensor, dtype):
    array, _ = read_embeds(by_torch(tensor), PARAM)
    assert array.dtype == dtype
    assert torch.equal(to_tensor(array).float(), tensor.float())


@pytest.mark.parametrize("grid", [[1, 4, 4], [[1, 4, 4]]])
def test_qwens_grid(grid):
    value = {"image_embeds": by_torch(FEATURES), "image_grid_thw": by_torch(torch.tensor(grid))}
    array, sizes = read_embeds(value, PARAM)
    assert (array.shape, sizes) == ((4, 6), (1, 4, 4))


@pytest.mark.parametrize("grid", [[4, 4], [[1, 4, 4], [1, 4, 4]], [1.0, 4.0, 4.0], [1, -4, -4], [0, 4, 4]])
def test_a_bad_grid_is_blamed_by_name(grid):
    value = {"image_embeds": by_torch(FEATURES), "image_grid_thw": by_torch(torch.tensor(grid))}
    complaint(value, f"{PARAM}.image_grid_thw")


@pytest.mark.parametrize("keys", [[], ["image_grid_thw"], ["image_embeds", "image_sizes"]])
def test_missing_and_unknown_keys(keys):
    assert str(keys) in complaint(dict.fromkeys(keys, by_torch(FEATURES)))


@pytest.mark.parametrize(
    ("value", "words"),
    [
        (FEATURES.long(), "dtype torch.int64"),
        (FEATURES.to(torch.complex64), "dtype torch.complex64"),
        (torch.tensor([[1, torch.nan, torch.inf]]), "2 values that are NaN or infinite"),
        (torch.tensor([[1e300]], dtype=torch.float64), "infinite"),
        (FEATURES.to_sparse(), "sparse"),
        (torch.zeros(1, 1).expand(10**6, 10**6), "expands 4 bytes"),
        (torch.zeros(0, 6), "no values"),
        (torch.zeros(4, 6, device="meta"), "no values"),
        ([FEATURES], "holds a list"),
        ({"a": FEATURES, "b": FEATURES}, "name it image_embeds"),
    ],
)
def test_unusable_tensors(value, words):
    assert words in complaint(by_torch(value))


def test_raw_values_and_half_files():
    assert "unknown format" in complaint(encoded(FEATURES.numpy().tobytes()))
    for write in (by_torch, by_safetensors, by_numpy):
        assert "cut off" in complaint(write(FEATURES)[:-40])


@pytest.mark.parametrize("write", [by_torch, by_numpy])
def test_pickled_code_does_not_run(write, tmp_path):
    class TouchesAFile:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    assert "other than tensors" in complaint(write(TouchesAFile()))
    assert not (tmp_path / "ran").exists()


def test_an_archive_is_measured_before_it_is_unpacked(monkeypatch):
    plain = zipfile.ZipFile(io.BytesIO(base64.b64decode(by_torch(torch.zeros(512, 512)))))
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as packed:
        for name in plain.namelist():
            packed.writestr(name, plain.read(name))
    monkeypatch.setattr(embeds, "MAX_IMAGE_BYTES", 10 * len(file.getvalue()))
    assert "unpacks to 1,04" in complaint(encoded(file.getvalue()))
