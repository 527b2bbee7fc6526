"""Mailboxes, runs, logs and their readers. It speaks to the store and to processes by ports."""
