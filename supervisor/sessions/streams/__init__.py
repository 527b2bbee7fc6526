"""Brings committed events to those who read them."""
