"""Packs, runs and rehearses the checks for a machine with a GPU."""
