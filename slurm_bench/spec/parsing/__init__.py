"""Read a recipe file, and expand its variants, sweep and expressions into cases."""
