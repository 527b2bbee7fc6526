"""Sessions' mailboxes, runs, event logs and readers. Adapters import only `service.py`."""
