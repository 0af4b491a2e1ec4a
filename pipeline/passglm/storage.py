"""The driver's view of local disks and object stores: listing, and whole small files."""

import functools
import glob
import os
import re
import shutil
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from passglm_workers.errors import InputError, PassglmError
from passglm_workers.reading.stores import is_remote, locate, patiently

#: What a writer that was killed leaves behind.
STAGED = re.compile(r"staged-[0-9a-f]{32}\.tmp")


class Entry(NamedTuple):
    path: str
    #: With links followed.
    real: str
    size: int


def is_hidden(name: str) -> bool:
    return name.startswith(".") or (name.startswith("_") and "=" not in name)


def is_pattern(path: str) -> bool:
    return glob.escape(path) != path


def absolute(path: str) -> str:
    return path if is_remote(path) else os.path.abspath(path)


def parents(path: str) -> list[str]:
    """The nearest comes first, and the last is a bucket or the root."""
    if not is_remote(path):
        return list(map(str, Path(path).parents))
    parts = path.split("/")
    return ["/".join(parts[:count]) for count in range(len(parts) - 1, 2, -1)]


def lies_in(path: str, folder: str) -> bool:
    path, folder = (each if is_remote(each) else os.path.realpath(each) for each in (path, folder))
    return folder == path or folder in parents(path)


class Storage(ABC):
    @abstractmethod
    def entry(self, path: str) -> Entry | None:
        """The file at this path."""

    @abstractmethod
    def is_folder(self, path: str) -> bool: ...

    @abstractmethod
    def names(self, folder: str) -> list[str]:
        """Empty if there is no such folder."""

    @abstractmethod
    def walk(self, folder: str) -> Iterator[Entry]:
        """Every file under it. A hidden file or folder is one entry of size 0."""

    @abstractmethod
    def matches(self, pattern: str) -> dict[str, Entry | None]:
        """A folder has no entry."""

    @abstractmethod
    def read(self, path: str) -> bytes: ...

    @abstractmethod
    def write(self, path: str, data: bytes | memoryview, *, private: bool = False) -> None:
        """Whenever the writer stops, the path has its old contents or the new ones."""

    @abstractmethod
    def remove(self, path: str) -> None:
        """A file that is gone already is no error."""

    @abstractmethod
    def remove_folder(self, folder: str) -> None:
        """As far as it can."""

    @abstractmethod
    def move(self, path: str, to: str) -> None: ...


def storage_for(path: str, endpoint: str | None) -> Storage:
    return Store(endpoint) if is_remote(path) else Disk()


class Disk(Storage):
    def entry(self, path: str) -> Entry | None:
        return Entry(path, os.path.realpath(path), os.path.getsize(path)) if os.path.isfile(path) else None

    def is_folder(self, path: str) -> bool:
        return os.path.isdir(path)

    def names(self, folder: str) -> list[str]:
        return sorted(os.listdir(folder)) if os.path.isdir(folder) else []

    def walk(self, folder: str, ancestors: frozenset[str] = frozenset()) -> Iterator[Entry]:
        real = os.path.realpath(folder)
        if real in ancestors:  # a link back up the tree
            return
        for child in list(os.scandir(folder)):
            try:
                if is_hidden(child.name):
                    yield Entry(child.path, child.path, 0)
                elif child.is_dir():
                    yield from self.walk(child.path, ancestors | {real})
                else:
                    own = os.path.realpath(child) if child.is_symlink() else os.path.join(real, child.name)
                    yield Entry(child.path, own, child.stat().st_size)
            except FileNotFoundError:
                if child.is_symlink():  # anything else was renamed by its writer a moment ago
                    raise

    def matches(self, pattern: str) -> dict[str, Entry | None]:
        return {path: self.entry(os.path.abspath(path)) for path in sorted(glob.glob(pattern, recursive=True))}

    def read(self, path: str) -> bytes:
        return Path(path).read_bytes()

    def write(self, path: str, data: bytes | memoryview, *, private: bool = False) -> None:
        folder = Path(path).parent
        folder.mkdir(parents=True, exist_ok=True)
        staged = folder / f"staged-{uuid.uuid4().hex}.tmp"
        try:
            with open(staged, "xb", opener=functools.partial(os.open, mode=0o600 if private else 0o666)) as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            staged.replace(path)
        finally:
            staged.unlink(missing_ok=True)

    def remove(self, path: str) -> None:
        Path(path).unlink(missing_ok=True)

    def remove_folder(self, folder: str) -> None:
        shutil.rmtree(folder, ignore_errors=True)

    def move(self, path: str, to: str) -> None:
        os.makedirs(os.path.dirname(to), exist_ok=True)
        os.replace(path, to)


class Store(Storage):
    def __init__(self, endpoint: str | None) -> None:
        self._endpoint = endpoint

    def _request(self, uri: str, action: Callable[[Any, str], Any]) -> Any:
        return patiently(uri, lambda: action(*locate(uri, self._endpoint)))

    def _listed(self, folder: str, *, recursive: bool) -> list[tuple[str, Any]]:
        """Each thing's path below the folder, and its `FileInfo`."""
        from pyarrow.fs import FileSelector

        def listed(filesystem: Any, key: str) -> list[tuple[str, Any]]:
            found = filesystem.get_file_info(FileSelector(key, allow_not_found=True, recursive=recursive))
            return sorted(((info.path[len(key) + 1 :], info) for info in found), key=lambda pair: pair[0])

        return self._request(folder, listed)

    def entry(self, path: str) -> Entry | None:
        info = self._request(path, lambda filesystem, key: filesystem.get_file_info(key))
        return Entry(path, path, info.size) if info.is_file else None

    def is_folder(self, path: str) -> bool:
        return self._request(path, lambda filesystem, key: filesystem.get_file_info(key)).type.name == "Directory"

    def names(self, folder: str) -> list[str]:
        return [name for name, _ in self._listed(folder, recursive=False)]

    def walk(self, folder: str) -> Iterator[Entry]:
        for below, info in self._listed(folder, recursive=True):
            parts = below.split("/")
            hidden = next((count for count, part in enumerate(parts, 1) if is_hidden(part)), None)
            if hidden or info.is_file:
                path = "/".join([folder, *parts[:hidden]])
                yield Entry(path, path, 0 if hidden else info.size)

    def matches(self, pattern: str) -> dict[str, Entry | None]:
        from fsspec.utils import glob_translate

        top = next((folder for folder in parents(pattern) if not is_pattern(folder)), None)
        if top is None:
            raise InputError(f"The bucket of {pattern!r} has a wildcard. Name each bucket as a source of its own.")
        wanted = re.compile(glob_translate(pattern[len(top) + 1 :]))
        found = ((f"{top}/{below}", info) for below, info in self._listed(top, recursive=True) if wanted.match(below))
        return {path: Entry(path, path, info.size) if info.is_file else None for path, info in found}

    def read(self, path: str) -> bytes:
        return self._request(path, lambda filesystem, key: filesystem.open_input_file(key).read())

    def write(self, path: str, data: bytes | memoryview, *, private: bool = False) -> None:
        def put(filesystem: Any, key: str) -> None:
            with filesystem.open_output_stream(key, compression=None) as stream:
                stream.write(data)

        self._request(path, put)

    def remove(self, path: str) -> None:
        with suppress(FileNotFoundError):
            self._request(path, lambda filesystem, key: filesystem.delete_file(key))

    def remove_folder(self, folder: str) -> None:
        with suppress(OSError, PassglmError):
            self._request(folder, lambda filesystem, key: filesystem.delete_dir(key))

    def move(self, path: str, to: str) -> None:
        self._request(path, lambda filesystem, key: filesystem.move(key, locate(to, self._endpoint)[1]))
