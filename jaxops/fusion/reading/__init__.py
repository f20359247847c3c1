"""Recognisers for the pieces that patterns are made of. They read the graph and change nothing."""
