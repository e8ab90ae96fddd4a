"""Submit points again, and decide when a changed copy of a point supersedes the original."""
