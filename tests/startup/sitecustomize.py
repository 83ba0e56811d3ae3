"""Loaded by the hundred processes that the tests start, which spend a quarter of their imports collecting garbage."""

import gc

gc.set_threshold(50_000)
