"""The command line: argument parsing and output, and no logic."""
