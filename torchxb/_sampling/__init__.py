"""Chooses the rows of a batch: at random, by id, by priority, or along a stream."""
