"""Devices. Each implements `Ops`, which models are written against, and `Backend`."""
