"""The Python API. The same addresses work on a node in this process and over HTTP."""
