"""Starting, watching and stopping OS processes: one mechanism for workers and programs."""
