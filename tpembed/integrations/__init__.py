"""Adapters for other packages, which are imported only when used."""
