"""Sharded tensors that act like whole ones, for code that was written for one device."""
