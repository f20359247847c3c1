"""Tokenizing Python strings: the host code around the compiled program."""
