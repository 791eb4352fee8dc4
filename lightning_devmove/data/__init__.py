"""Loaders and collation for several data sets. Nothing here knows of Lightning."""
