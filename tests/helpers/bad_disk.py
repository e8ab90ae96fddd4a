"""A Python for the cluster file's `python`, under which the job's supervisor sees a faulty file system."""

_PYTHON = """#!/usr/bin/python3
import errno, fcntl, os, runpy, sys, time
if sys.argv[-1] != "supervise":
    os.execv(sys.executable, [sys.executable, *sys.argv[1:]])

def fault():
    try:
        with open({switch!r}) as file:
            return file.read()
    except FileNotFoundError:
        return ""

def flock(descriptor, how):
    if {flock_error}:
        raise OSError({flock_error}, "Unknown error")

def replace(*paths, real=os.replace):
    while fault() == "hang":
        time.sleep(0.05)
    if name := fault():
        open({switch!r} + ".seen", "w").close()
        raise OSError(getattr(errno, name), os.strerror(getattr(errno, name)))
    real(*paths)

os.replace = replace
if {flock_error} is not None:
    fcntl.flock = flock
sys.argv = sys.argv[-2:]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def python_with_bad_disk(switch, flock_error=None):
    """`flock` fails with `flock_error`. With 0 it succeeds without locking, as if other holders were on other nodes.

    No file can be replaced while the file `switch` holds `hang` or the name of an errno. A failure makes `switch`.seen.
    """
    return _PYTHON.format(switch=str(switch), flock_error=flock_error)
