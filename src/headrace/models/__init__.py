"""Checkpoints, and the model families that map them onto one shared decoder."""
