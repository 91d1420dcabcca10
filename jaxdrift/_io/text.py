"""The text of a file that a person has typed or a spreadsheet has saved, also a compressed one."""

import contextlib
import gzip
import io
import json
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import IO

ARCHIVES = ".gz", ".zip"
# What the libraries raise for an archive that is damaged, cut short or locked by a password.
_DAMAGE = gzip.BadGzipFile, zipfile.BadZipFile, zlib.error, EOFError, RuntimeError


def read_text(
    path: Path, most_bytes: int, encoding: str | None = None, errors: str = "strict"
) -> str:
    """The text with plain line ends. Without an `encoding` it is UTF-8, UTF-16 or UTF-32."""
    with _unpack(path) as (file, _):
        data = file.read(most_bytes + 1)
    if len(data) > most_bytes:
        unpacked = " when it is unpacked" if path.suffix.lower() in ARCHIVES else ""
        raise ValueError(f"the file may have at most {most_bytes >> 20} MiB{unpacked}")
    encoding = json.detect_encoding(data) if encoding is None else encoding
    try:
        return io.TextIOWrapper(io.BytesIO(data), encoding, errors).read().removeprefix("\ufeff")
    except (LookupError, TypeError):
        raise ValueError(
            f'encoding must name a code page, such as "cp1252" or "cp1251", got {encoding!r}'
        ) from None
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise ValueError(
            f"line {line} is not written in {encoding}. Save the file as UTF-8, or name its code "
            'page, as in { file = "…", encoding = "cp1252" } for Western Europe or "cp1251" for '
            "Cyrillic"
        ) from None


def inner_suffix(path: Path) -> str:
    """The ending of the file's name in lower case, or of the name of its unpacked content."""
    if path.suffix.lower() not in ARCHIVES:
        return path.suffix.lower()
    with _unpack(path) as (_, name):
        suffixes = [x for x in PurePath(name.lower()).suffixes if x not in ARCHIVES]
    return suffixes[-1] if suffixes else ".csv"


@contextlib.contextmanager
def _unpack(path: Path) -> Iterator[tuple[IO[bytes] | gzip.GzipFile, str]]:
    """Yields the file's content and its name. Nothing is unpacked before it is read."""
    try:
        if path.suffix.lower() == ".zip":
            with zipfile.ZipFile(path) as archive, archive.open(name := _member(archive)) as file:
                yield file, name
        else:
            with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
                yield file, path.name
    except _DAMAGE as error:
        raise ValueError(f"it cannot be unpacked ({error}); give the unpacked file") from None


def _member(archive: zipfile.ZipFile) -> str:
    """The archive's one file. macOS adds hidden ones of its own."""
    names = [x.filename for x in archive.infolist() if not x.is_dir()]
    names = [name for name in names if not PurePath(name).name.startswith(".")]
    if len(names) != 1:
        raise ValueError(f"it must hold one file, and holds {len(names)}; unpack the one you want")
    return names[0]
