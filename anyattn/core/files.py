"""Writing a file without risk to what it holds."""

import os
import shutil
import tempfile
from pathlib import Path


def write_whole(path: Path, text: str) -> None:
    """Whole or not at all, so neither a reader nor a full disk ever leaves part of it. Links and permissions stay."""
    data = text.encode()
    if path.exists() and not path.is_file():  # such as /dev/stdout
        path.write_bytes(data)
        return
    path = Path(os.path.realpath(path))
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        if path.exists():
            draft.touch()
            shutil.copymode(path, draft)  # first, so that a read-only file is refused
        with open(draft, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
