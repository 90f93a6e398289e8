"""Walking folders and writing files safely."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from fastrpn.errors import InputError

StrPath = str | os.PathLike[str]


@contextmanager
def atomic_write(path: StrPath) -> Iterator[BinaryIO]:
    """Open a binary file that replaces `path` only once it is complete and on disk.

    Missing folders are made. If the block fails, `path` is as it was. Only a kill can leave
    the temporary file, `.fastrpn-*.tmp`, beside it.
    """
    target = Path(path).resolve()
    if target.exists() and not target.is_file():
        raise InputError(f"{path}: cannot be written, because it exists and is not a regular file")
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary = target.with_name(f".fastrpn-{secrets.token_hex(8)}.tmp")
    try:
        with temporary.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(target)
    except OSError as error:
        if error.errno and error.filename in (None, str(temporary)):
            error.filename = os.fspath(path)
        raise
    finally:
        if temporary.exists():
            temporary.unlink()


def is_hidden(name: str) -> bool:
    """Dot files, and the folders that operating systems add to archives and disks."""
    return name.startswith(".") or name in ("__MACOSX", "lost+found", "$RECYCLE.BIN", "System Volume Information")


def walk(folder: StrPath) -> Iterator[str]:
    """Every visible file below `folder`, in sorted order. Links are followed, except back up the tree."""

    def visit(current: str, ancestors: frozenset[str]) -> Iterator[str]:
        real = os.path.realpath(current)
        if real in ancestors:
            return
        try:
            with os.scandir(current) as scan:
                entries = sorted((entry.is_dir(), entry.path) for entry in scan if not is_hidden(entry.name))
        except OSError as error:
            raise InputError(f"{current}: cannot list this folder: {error.strerror}") from error
        for is_folder, path in entries:
            if is_folder:
                yield from visit(path, ancestors | {real})
            else:
                yield path

    return visit(os.fspath(folder), frozenset())
