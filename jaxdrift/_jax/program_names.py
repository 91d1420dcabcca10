"""See `program_store.py`."""

from .program_store import source_digest as source_digest
