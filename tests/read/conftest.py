import pytest

from tests.read.job import TINY


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return str(path)

    return write


@pytest.fixture(params=["auto", TINY], ids=["one chunk", "tiny chunks"])
def chunk_mb(request):
    return request.param
