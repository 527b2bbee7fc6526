"""The store: one port, and its adapters for SQLite and PostgreSQL."""
