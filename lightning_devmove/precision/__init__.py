"""Half-precision training on float32 master weights, and watching its loss scale."""
