"""What one transaction decides. Every promise about order and exactly-once is kept here.

Each change to the store is a *command* (commands.py). A `Transaction` locks the sessions that its
commands name, applies the commands to a working copy of their rows, claims sessions for this node,
and writes the copy back. Nothing here waits or knows of a process, so any node can apply any
command.
"""
