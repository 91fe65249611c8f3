"""New weights for a compiled model. Each step works on a copy, so the old one serves until all is well."""
