"""Group commit: commands wait in a queue, and each commit takes all that have arrived."""
