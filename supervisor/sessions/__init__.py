"""Mailboxes, runs, logs and their readers. Adapters outside use `service.py` alone."""
