import time

__version__ = "0.1.0"

# Files that change later no longer say which version this process runs.
IMPORTED_AT = time.time()
