"""Files that a job's workers keep in the output folder for a while."""

import contextlib
from collections.abc import Iterator
from functools import partial

from raypack import files
from raypack.runners.choose import Runner
from raypack.store.folder import Folder


@contextlib.contextmanager
def scratch_files(runner: Runner, folder: Folder, prefix: str) -> Iterator[None]:
    """Checks that every worker sees the folder, and at the end removes the files whose names have this prefix."""

    def remove() -> None:
        for name in folder.sizes():
            if name.startswith(prefix):
                folder.remove(name)

    with files.cleaning_up(remove):
        folder.write(f"{prefix}probe", b"")
        runner.require_visible({f"output.path {folder}": partial(folder.read, f"{prefix}probe")})
        yield
