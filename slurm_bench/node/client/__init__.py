"""The built-in client, and the figures that every client is reduced to."""
