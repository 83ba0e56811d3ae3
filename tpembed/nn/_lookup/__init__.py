"""The embedding layers."""
