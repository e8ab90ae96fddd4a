"""The user's prompts and traces: read in whichever form they come, and stored in one."""
