"""Reads convs from the libraries' own notations."""
