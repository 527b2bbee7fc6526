"""HTTP: thin adapters over the sessions, and a view of the node."""
