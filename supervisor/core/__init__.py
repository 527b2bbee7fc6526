"""Rules and vocabulary, with no I/O and no clock."""
