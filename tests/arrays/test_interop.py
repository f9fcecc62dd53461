"""Other libraries accept float-array arrays directly, including pending and lazy ones."""

import threading

import numpy as np
import pytest

import float_array as fa
from tests.support import same_bits

pytestmark = pytest.mark.slow
VALUES = np.random.default_rng(0).random((12, 3), np.float32)


def delayed(values):
    array, writer = fa.promise(values)
    writer.buffer[...] = values
    threading.Timer(0.01, writer.finish).start()
    return array


@pytest.fixture(params=["in memory", "pending", "lazy"])
def as_array(request):
    forms = {"in memory": fa.FloatBuffer, "pending": delayed, "lazy": lambda v: fa.chunked(v) * 1}
    return forms[request.param]


def test_scikit_learn(as_array):
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import cross_val_score, train_test_split
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    labels, model = np.arange(12) % 2, make_pipeline(StandardScaler(), LogisticRegression())
    expected = cross_val_score(model, VALUES, labels, cv=2)
    same_bits(cross_val_score(model, as_array(VALUES), as_array(labels), cv=2), expected)
    parts = [train_test_split(x, random_state=0)[0] for x in (as_array(VALUES), VALUES)]
    same_bits(*parts)


def test_scipy(as_array):
    from scipy import linalg, ndimage, sparse, spatial, special, stats

    for call in (
        *(special.softmax, special.expit, stats.zscore, linalg.svdvals),
        lambda x: spatial.distance.cdist(x, x),
        lambda x: ndimage.gaussian_filter(x, 1),
        lambda x: sparse.csr_array(x).toarray(),
    ):
        same_bits(call(as_array(VALUES)), call(VALUES))


def test_pandas(as_array):
    import pandas as pd

    pd.testing.assert_frame_equal(pd.DataFrame(as_array(VALUES)), pd.DataFrame(VALUES))
    frame = pd.DataFrame({"a": as_array(VALUES[:, 0])})
    frame["b"], frame["c"] = as_array(VALUES[:, 1]), pd.Series(as_array(VALUES[:, 2]))
    same_bits(frame.to_numpy(), VALUES)


def test_xarray(as_array):
    import xarray as xr

    def work(x):
        named = xr.DataArray(x, dims=["row", "column"])
        return (named - named.mean("row")).isel(row=[3, 1]).transpose().values

    same_bits(work(as_array(VALUES)), work(VALUES))


def test_matplotlib(as_array):
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.figure import Figure

    def drawn(x):
        canvas = FigureCanvasAgg(Figure((2, 1)))
        a, b, c, d = canvas.figure.subplots(1, 4)
        a.plot(x), b.imshow(x), c.scatter(x[:, 0], x[:, 1], c=x[:, 2]), d.hist(x[:, 0])
        canvas.draw()
        return np.array(canvas.buffer_rgba())

    same_bits(drawn(as_array(VALUES)), drawn(VALUES))


def test_pillow(as_array):
    from PIL import Image

    pixels = np.arange(60, dtype=np.uint8).reshape(4, 5, 3)
    for view in (lambda x: x, lambda x: x[::-1, ::2, 0]):
        same_bits(Image.fromarray(view(as_array(pixels))), view(pixels))
        shown = np.asarray(view(as_array(pixels)))
        same_bits(shown, view(pixels))
        assert fa.asarray(shown).frozen and not shown.flags.writeable


def test_arrow(as_array):
    import pyarrow as pa

    assert pa.array(as_array(VALUES)[:, 1]) == pa.array(VALUES[:, 1])
    assert pa.table({"x": as_array(VALUES)[0]})["x"].to_pylist() == VALUES[0].tolist()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_torch(as_array, dtype):
    import torch

    x, expected = as_array(VALUES).astype(dtype), torch.from_numpy(VALUES).to(getattr(torch, dtype))
    assert torch.equal(torch.as_tensor(x), expected)
    assert torch.equal(torch.cat(list(torch.utils.data.DataLoader(x, batch_size=5))), expected)
