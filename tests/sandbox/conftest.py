import os
import re
import shutil

import pytest

from tests.helpers.sandbox.containers import Registry
from tests.helpers.sandbox.rig import STATE, Account, cancel_all_jobs, has_current_slurm, need_sandbox


@pytest.fixture(scope="session")
def sandbox():
    need_sandbox()


@pytest.fixture
def only_current_slurm(sandbox):
    """For a test of the step manager or of a private /tmp. It also needs the marker `current_slurm`."""
    if not has_current_slurm():
        pytest.skip("needs a sandbox with SLURM_BENCH_SLURM=current")


@pytest.fixture
def account(sandbox, request):
    """Makes a user on a host, with a new home for this test."""
    made = []

    def make(host, user):
        name = re.sub(r"\W+", "-", request.node.name)[-40:]
        made.append(Account(host, user, STATE / "home" / user / f"{name}-{os.urandom(2).hex()}"))
        return made[-1]

    yield make
    for each in made:
        each.stop()
    cancel_all_jobs()
    (STATE / "sudoers.d/test").unlink(missing_ok=True)


@pytest.fixture(scope="session")
def registry(sandbox):
    running = Registry()
    running.push()
    yield running
    running.stop()


@pytest.fixture
def login(account):
    user = account("login", "sbench")
    user.cluster()
    return user


@pytest.fixture
def laptop(account, login):
    """It has no Slurm commands, and neither it nor the cluster's user can read the other's home."""
    user = account("laptop", "sbench-laptop")
    shutil.copytree(user.home.parent / ".ssh", user.home / ".ssh")
    user.defaults |= {"ssh": {"host": "login", "user": "sbench"}, "workdir": str(login.home / "work dir")}
    user.cluster()
    return user
