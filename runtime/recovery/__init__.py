"""How an attempt goes on from an earlier one, without a gap or a repeat for its clients.

A retry starts from the run's last checkpoint. The events logged after that checkpoint are the run's
*tail*, and clients may already have them. The handler deals with the tail in one of three ways:

- replay.py: it yields the same events again, and each is matched with the log and dropped.
- resume.py: it is given the tail, and goes on after it.
- rewind.py: it logs an event that voids the tail, and starts again.

Those three are for events outside steps. A finished step is not called again, and its events stay
valid. In this package, an event that no rewind has voided is called *standing*.

- steps.py: which call gets which stored result.
- interrupted.py: the events of steps that did not finish.
"""
