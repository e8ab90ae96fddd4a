"""Submit points again, and decide when a changed copy of a point supersedes the original.

- `rerun.py` chooses the points of a rerun, and records and sends the submission.
- `copies.py` plans those points. An unchanged point gets a new attempt. A point that `--set` changes becomes a new
  point, whose `parent` is the original.
- `superseding.py` reads the `parent` links and the results, and decides which copies take their original's place.
"""
