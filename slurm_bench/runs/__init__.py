"""The run directory: submit, track and rerun. Called, it gives the runs submitted from this machine, newest first.

Example:
    sb.runs()[0].wait()  # after the kernel has restarted
"""
