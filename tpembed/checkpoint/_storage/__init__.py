"""A checkpoint on disk: its folder, its files and their format. Nothing here knows of models."""
