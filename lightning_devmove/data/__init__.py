"""Loaders and collation for several data sets. Nothing here imports Lightning."""
