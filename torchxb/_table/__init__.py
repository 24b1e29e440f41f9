"""Typed columns on a store: how items become columns, and how any rows are read and written."""
