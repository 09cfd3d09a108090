"""Prompts and messages in, parsed results out, over any `Engine`."""
