"""The rules that a transaction applies. They enforce every ordering and exactly-once guarantee.

Each change to the store is a *command* (commands.py). A `Transaction` locks the sessions that its
commands name, applies the commands to a working copy of their rows, claims sessions for this node,
and writes the copy back. Nothing here waits or knows of a process, so any node can apply any
command.
"""
