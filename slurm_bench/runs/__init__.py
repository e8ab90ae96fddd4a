"""The run directory, which is all the state there is, and what changes it: submit, track, rerun."""
