import pytest

from float_array.kernels.native import build, loader
from stress.kernels import using


@pytest.fixture(scope="session")
def built():
    """Return the instruction levels that run here, first building missing or stale libraries."""
    if not loader.levels():
        build.build()
        loader.levels.cache_clear()
        loader.level.cache_clear()
    return list(loader.levels())


@pytest.fixture
def compiled(built):
    with using(built[-1]):
        yield loader.compiled()


@pytest.fixture(params=[loader.NUMPY_FALLBACK, *build.LEVELS])
def level(request, built):
    if request.param not in (loader.NUMPY_FALLBACK, *built):
        pytest.skip(f"this processor lacks {request.param}")
    with using(request.param):
        yield request.param
