"""The package's version, and the time at which it was imported."""

import time

__version__ = "0.4.0.dev0"

# A source file that changes after this time may differ from the code that this process runs.
IMPORTED_AT = time.time()
