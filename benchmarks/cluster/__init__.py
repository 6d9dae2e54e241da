"""Transfers between two local workers, against bare Gloo."""
