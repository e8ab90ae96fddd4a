"""This package tracks which files a run wrote, so that no other file is ever overwritten or deleted."""
