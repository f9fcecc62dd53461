import pytest

from float_array.kernels import build, library
from stress.kernels import using


@pytest.fixture(scope="session")
def built():
    """The levels that run here. A checkout whose libraries are missing or stale gets new ones."""
    if not library.levels():
        build.build()
        library.levels.cache_clear()
        library.level.cache_clear()
    return list(library.levels())


@pytest.fixture
def compiled(built):
    with using(built[-1]):
        yield library.compiled()


@pytest.fixture(params=[library.TWINS, *build.LEVELS])
def level(request, built):
    if request.param not in (library.TWINS, *built):
        pytest.skip(f"this processor lacks {request.param}")
    with using(request.param):
        yield request.param
