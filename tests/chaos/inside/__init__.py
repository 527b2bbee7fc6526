"""What runs inside the nodes, which have this folder on their PYTHONPATH."""
