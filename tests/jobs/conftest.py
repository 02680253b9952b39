import pytest

from logitpack.jobs.corpus import Source
from logitpack.jobs.read import Dialect
from logitpack.jobs.rows import Columns
from tests.jobs.support import save


@pytest.fixture
def read(tmp_path):
    def read(name, content, columns=None, **dialect):
        path = save(tmp_path / name, content)
        return list(Source(path, columns or Columns(), Dialect(**dialect)).examples())

    return read
