from itertools import count

import pytest


@pytest.fixture
def write(tmp_path):
    """Writes lines to a new file and returns its path."""
    numbers = count()

    def write(lines):
        path = tmp_path / f"{next(numbers)}.txt"
        path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
        return str(path)

    return write
