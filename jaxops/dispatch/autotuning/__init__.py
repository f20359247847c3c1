"""Choosing the fastest correct implementation of a call, by timing the candidates on the device."""
