"""Checkpoint reading and graph writing."""
