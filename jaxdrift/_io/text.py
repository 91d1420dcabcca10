"""The text of a file that a person has typed or a spreadsheet has saved."""

import io
import json
from pathlib import Path


def read_text(path: Path, most_bytes: int) -> str:
    """Decodes leniently: Windows writes byte order marks, UTF-16 and local code pages."""
    with path.open("rb") as file:
        data = file.read(most_bytes + 1)
    if len(data) > most_bytes:
        raise ValueError(f"the file may have at most {most_bytes >> 20} MiB")
    return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), "replace").read()
