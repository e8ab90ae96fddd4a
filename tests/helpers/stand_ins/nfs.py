"""Makes this process see a folder as an NFS client does, on a mount whose `flock` is local or fails.

The client remembers that a name is missing until the name's folder is listed, or this process creates something in it.
A real client also forgets after a minute. This one does not, so code that waits for that fails its test.
Only the standard library is used, because this file also runs on the sandbox's nodes.
"""

import builtins
import errno
import fcntl
import io
import os


def mount(root, flock_error):
    """`flock` fails with `flock_error`. With 0 it succeeds without locking, as if other holders were on other nodes."""
    missing, real_stat = {}, os.stat

    def steps_to(path):
        """Each folder on the way from `root` to the path, with the name that is looked up in it."""
        path = "" if isinstance(path, int) else os.path.abspath(os.fsdecode(path))
        if not path.startswith(f"{root}/"):
            return []
        names = path[len(f"{root}/") :].split("/")
        return [(os.path.join(root, *names[:depth]), name) for depth, name in enumerate(names)]

    def look_up(path):
        for folder, name in steps_to(path):
            if name not in missing.get(folder, ()):
                try:
                    real_stat(os.path.join(folder, name), follow_symlinks=False)
                    continue
                except FileNotFoundError:
                    missing.setdefault(folder, set()).add(name)
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), os.fspath(path))

    def forget_the_way_to(path):
        for folder, _ in steps_to(path)[-1:]:
            missing.pop(folder, None)

    def wrap(owner, name, before):
        real = getattr(owner, name)

        def call(*args, **options):
            if args and options.get("dir_fd") is None:
                before(*args, **options)
            return real(*args, **options)

        setattr(owner, name, call)

    def before_open(path, mode="r", *_, **__):
        creates = mode & os.O_CREAT if isinstance(mode, int) else set(mode) & set("wax")
        (forget_the_way_to if creates else look_up)(path)

    def before_listing(path):
        look_up(path)
        if not isinstance(path, int):
            missing.pop(os.path.abspath(os.fsdecode(path)), None)

    def flock(descriptor, how):
        if flock_error:
            raise OSError(flock_error, "Unknown error")

    for owner in (builtins, io, os):
        wrap(owner, "open", before_open)
    for name in ("stat", "lstat"):
        wrap(os, name, lambda path, **_: look_up(path))
    for name in ("listdir", "scandir"):
        wrap(os, name, before_listing)
    for name in ("replace", "rename", "link", "symlink"):
        wrap(os, name, lambda source, target, *_, **__: forget_the_way_to(target))
    wrap(os, "mkdir", lambda path, *_, **__: forget_the_way_to(path))
    fcntl.flock = flock
