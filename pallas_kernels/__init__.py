"""Mosaic GPU kernels: arrays in, arrays out. Not public API."""
