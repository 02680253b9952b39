import pytest

from logitpack.jobs.reading.source import Dialect, Source
from logitpack.jobs.rows import Columns
from tests.jobs.support import save


@pytest.fixture
def read(tmp_path):
    def read(name, content, columns=None, **dialect):
        path = save(tmp_path / name, content)
        with Source(path, columns or Columns(), Dialect(**dialect)) as source:
            return list(source.requests())

    return read
