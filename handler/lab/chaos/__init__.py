"""Drives real daemons through faults, records what happened, and checks it."""
