"""The Python API: one kind of address, over a node in this process or over HTTP."""
