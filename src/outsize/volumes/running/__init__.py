"""Carry out a schedule."""
