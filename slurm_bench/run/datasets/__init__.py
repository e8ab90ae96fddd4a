"""Read the user's prompts and traces in any supported format, and store them in one canonical form."""
