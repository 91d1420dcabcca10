"""The text of a file that a person has typed or a spreadsheet has saved."""

import io
import json
from pathlib import Path


def read_text(
    path: Path, most_bytes: int, encoding: str | None = None, errors: str = "strict"
) -> str:
    """The text with plain line ends. Without an `encoding` it is UTF-8, UTF-16 or UTF-32."""
    with path.open("rb") as file:
        data = file.read(most_bytes + 1)
    if len(data) > most_bytes:
        raise ValueError(f"the file may have at most {most_bytes >> 20} MiB")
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
