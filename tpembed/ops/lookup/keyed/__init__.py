"""Keyed tables: finding, inserting and evicting keys, reading and pooling rows, and updating them."""
