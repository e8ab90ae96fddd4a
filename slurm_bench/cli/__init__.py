"""The command line, which only parses arguments, calls the Python API and prints the outcome.

`parser` maps each command to a handler, a function that takes the parsed options and may return an exit code. The
modules that end in `views` format what the handlers print, and `output` writes it to the terminal.
"""
