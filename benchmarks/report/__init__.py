"""Turns a results file into the performance page, and the README's table and chart."""
