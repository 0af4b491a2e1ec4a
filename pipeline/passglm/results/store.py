"""A fit or a stream in a folder: a JSON manifest, and the array file that it names.

The arrays get a fresh name and the manifest is written last, so a reader sees the old contents or the new ones
whenever the writer stops.
"""

import fnmatch
import io
import json
import os
import re
import uuid
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from passglm.results.text import as_json
from passglm.storage import STAGED, lies_in, parents, storage_for
from passglm_workers.errors import InputError, TransientError, listed, one_line
from passglm_workers.reading.stores import is_remote

_ARRAYS = re.compile(r"arrays-[0-9a-f]{32}\.npz")
# Written for a moment, to see whether a cluster's workers share the folder.
_PROBE = re.compile(r"probe-[0-9a-f]{32}\.tmp")
# A file browser leaves these in any folder that it shows.
_DESKTOP = (".DS_Store", "Thumbs.db", "desktop.ini")
_LARGEST_EXPORT = 2 << 30
#: What reading a damaged file raises.
DAMAGE = (OSError, ValueError, LookupError, TypeError, AttributeError, EOFError, RuntimeError, zipfile.BadZipFile)


@dataclass(frozen=True)
class Folder:
    """An absolute path or a URI."""

    path: str
    endpoint: str | None = None

    def __truediv__(self, name: str) -> "Folder":
        return Folder(f"{self.path}/{name}", self.endpoint)

    def __str__(self) -> str:
        return self.path

    def names(self) -> list[str]:
        return storage_for(self.path, self.endpoint).names(self.path)

    def read(self, name: str) -> bytes:
        return storage_for(self.path, self.endpoint).read(f"{self.path}/{name}")

    def write(self, name: str, data: bytes | memoryview, *, private: bool = False) -> None:
        storage_for(self.path, self.endpoint).write(f"{self.path}/{name}", data, private=private)

    def remove(self, name: str) -> None:
        storage_for(self.path, self.endpoint).remove(f"{self.path}/{name}")

    def require_usable(self, what: str, sources: Sequence[str], is_ours: Callable[[str], bool], rule: str) -> None:
        """It must be clear of the sources, writable, and hold nothing foreign."""
        with self.saving(what):
            for source in sources:
                if lies_in(self.path, source) or lies_in(source, self.path) or _would_match(self.path, source):
                    raise self.unusable(what, f"it is, holds or lies inside the source {source}")
            if not is_remote(self.path):
                existing = next(place for place in (self.path, *parents(self.path)) if os.path.exists(place))
                if not os.path.isdir(existing):
                    raise self.unusable(what, f"{existing} is a file")
                if not os.access(existing, os.W_OK | os.X_OK):
                    raise self.unusable(what, f"{existing} is not writable")
            if foreign := [
                n
                for n in self.names()
                if not (n in _DESKTOP or STAGED.fullmatch(n) or _PROBE.fullmatch(n) or is_ours(n))
            ]:
                raise self.unusable(what, f"it holds {listed(foreign, 3)}, and {rule}")

    def unusable(self, what: str, cause: str | None) -> InputError:
        return InputError(f"Cannot save the {what} in {self}: {cause}. Choose another folder.")

    @contextmanager
    def saving(self, what: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise self.unusable(what, error.strerror or one_line(error)) from None


@dataclass(frozen=True)
class Format:
    noun: str
    version: int

    @property
    def name(self) -> str:
        return f"passglm-{self.noun}"

    @property
    def manifest_name(self) -> str:
        return f"{self.noun}.json"

    @property
    def stamp(self) -> dict[str, Any]:
        return {"format": self.name, "version": self.version}

    def require_writable(self, folder: Folder, sources: Sequence[str]) -> None:
        def is_ours(name: str) -> bool:
            return self.manifest(folder) is not None if name == self.manifest_name else bool(_ARRAYS.fullmatch(name))

        rule = f"only an empty folder or one with an earlier {self.manifest_name} is replaced"
        folder.require_usable(self.noun, sources, is_ours, rule)

    def write(self, folder: Folder, record: dict[str, Any], arrays: dict[str, Any], sources: Sequence[str]) -> None:
        self.require_writable(folder, sources)
        name, earlier = f"arrays-{uuid.uuid4().hex}.npz", self.manifest(folder)
        manifest = as_json({**self.stamp, "arrays": name, "checksum": _checksum(record), self.noun: record})
        with folder.saving(self.noun):
            folder.write(name, packed(arrays))
            try:
                folder.write(self.manifest_name, manifest.encode())
            except OSError:
                folder.remove(name)
                raise
            if earlier and _ARRAYS.fullmatch(str(earlier.get("arrays"))):
                folder.remove(earlier["arrays"])

    @contextmanager
    def read(self, folder: Folder) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
        """The record and the arrays. What the caller then finds missing or misshapen is reported as damage too."""
        manifest = self.manifest(folder)
        if manifest is None:
            raise InputError(
                f"{folder} holds no readable {self.manifest_name}. Give a folder with a saved {self.noun}."
            )
        self.require_version(manifest, folder)
        with self.reading(folder):
            if _checksum(manifest[self.noun]) != manifest["checksum"]:
                raise ValueError(f"the checksum of {self.manifest_name} is wrong")
            yield manifest[self.noun], unpacked(folder.read(os.path.basename(manifest["arrays"])))

    @contextmanager
    def reading(self, folder: Folder) -> Iterator[None]:
        try:
            yield
        except TransientError:
            raise
        except DAMAGE as error:
            raise InputError(
                f"The {self.noun} in {folder} is damaged: {one_line(error)}. Restore it, or make it again."
            ) from None

    def require_version(self, manifest: dict[str, Any], folder: Folder) -> None:
        if manifest.get("version") != self.version:
            raise InputError(
                f"The {self.noun} in {folder} has format version {manifest.get('version')!r}, and this passglm reads "
                f"version {self.version}. Upgrade passglm."
            )

    def manifest(self, folder: Folder) -> dict[str, Any] | None:
        with suppress(OSError):
            data, manifest = folder.read(self.manifest_name), None
            with suppress(ValueError, RecursionError):
                manifest = json.loads(data)
            return manifest if isinstance(manifest, dict) and manifest.get("format") == self.name else None
        return None


FITS, STREAMS, SEGMENTS = Format("fit", 1), Format("stream", 1), Format("segments", 1)


def write_file(path: str, endpoint: str | None, data: bytes, sources: Sequence[str], mark: bytes) -> None:
    """It replaces only a file that holds the `mark`. A Parquet file among the sources would count as rows."""
    folder, name = Folder(os.path.dirname(path), endpoint), os.path.basename(path)
    for source in sources:
        if lies_in(path, source) or _would_match(path, source):
            raise folder.unusable(name, f"it would lie inside the source {source}")
    with folder.saving(name):
        earlier = storage_for(path, endpoint).entry(path)
        if earlier and earlier.size and (earlier.size > _LARGEST_EXPORT or mark not in folder.read(name)):
            raise InputError(f"{path} exists, and passglm did not write it. Choose another name, or remove it.")
        folder.write(name, data)


def _checksum(record: dict[str, Any]) -> int:
    """Of its values in their order, so that a change of line ends or of indentation does no harm."""
    return zlib.crc32(json.dumps(record).encode())


def packed(arrays: dict[str, Any]) -> memoryview:
    import numpy as np

    buffer = io.BytesIO()
    np.savez(buffer, **arrays)
    return buffer.getbuffer()


def unpacked(data: bytes) -> dict[str, Any]:
    import numpy as np

    if name := zipfile.ZipFile(io.BytesIO(data)).testzip():
        raise ValueError(f"the checksum of {name} is wrong")
    with np.load(io.BytesIO(data), allow_pickle=False) as file:
        return dict(file)


def _would_match(path: str, pattern: str) -> bool:
    """Whether a glob would take the folder, or one above it, for part of the lake."""
    parts, wanted = path.split("/"), pattern.split("/")
    if "**" in wanted:
        wanted = wanted[: wanted.index("**")] if wanted[-1] in ("*", "**") else wanted
    return len(parts) >= len(wanted) and all(map(fnmatch.fnmatchcase, parts, wanted))
