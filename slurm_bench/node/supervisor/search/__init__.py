"""The search for the most load within a limit. docs/search.md gives the method."""
