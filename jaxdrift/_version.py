import time

__version__ = "0.2.0.dev0"

# Files that change later no longer say which version this process runs.
IMPORTED_AT = time.time()
