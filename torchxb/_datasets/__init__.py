"""Reads the offline datasets that other libraries write."""
