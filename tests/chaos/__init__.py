"""Puts real supervisors under traffic and faults, and checks the promises against what was seen."""
