"""Engines in other processes and on other machines, behind the same `Engine` interface."""
