"""Slurm sends one mail when a submission has ended."""

import os

import pytest

from tests.helpers.sandbox.rig import STATE, assert_nothing_is_left
from tests.helpers.support import ENVS, eventually, simulate

REFUSES_THE_MAIL_JOB = """
case $* in *--mail-type*) echo 'sbatch: error: QOSMinGRES' >&2; exit 1; esac
exec /usr/bin/sbatch "$@"
"""
TWO_JOBS = {"a": {}, "b": {"deployment.engine.args.seed": 1}}


@pytest.fixture
def mails(login):
    """Gives the cluster file an address, and returns the subjects of the mails to it once the queue is empty."""
    address, log = f"{os.urandom(4).hex()}@example.com", STATE / "log/mail.log"
    login.cluster(mail=address)

    def subjects():
        return [line for line in log.read_text().splitlines() if line.endswith(address)] if log.exists() else []

    def after_the_last_job():
        assert_nothing_is_left()
        eventually(subjects)
        return subjects()

    return after_the_last_job


@pytest.mark.both_slurms
@pytest.mark.parametrize(
    ("variants", "outcome"),
    [({"a": {}}, "COMPLETED"), (TWO_JOBS, "COMPLETED"), ({"a": simulate("fault=oom"), "b": {}}, "FAILED")],
    ids=["one job", "two jobs", "the first of two jobs fails"],
)
def test_one_mail_tells_how_the_whole_run_ended(login, mails, variants, outcome):
    login.submit(name="mailed", variants=variants)
    (subject,) = mails()
    assert "Name=mailed" in subject and outcome in subject


def test_a_site_that_refuses_the_mail_job_mails_about_the_last_job(login, mails):
    login.env["PATH"] = f"{login.home}/bin:{ENVS}/dev/bin:/usr/bin:/bin"
    login.program("sbatch", REFUSES_THE_MAIL_JOB)
    done = login.cli("submit", login.recipe(name="mailed", variants=TWO_JOBS), "--cluster=site", "--rehearse").ok()
    assert "QOSMinGRES" in done.err and "Slurm will mail" not in done.err
    (subject,) = mails()
    assert "Name=mailed.b" in subject
