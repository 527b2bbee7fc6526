"""What the forkserver imports, so that a new worker process has nothing to load but its handler."""

import gc
import multiprocessing.popen_forkserver  # noqa: F401 (unpickling descriptors needs it)

from . import worker  # noqa: F401

gc.freeze()  # a collection in the child would touch, and so copy, every page
