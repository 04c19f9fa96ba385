"""Assemble the rules into a step graph."""
