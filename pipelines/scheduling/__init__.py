"""Requests, and the loop that runs them together in steps."""
