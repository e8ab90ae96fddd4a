"""From a laptop with no Slurm and no shared disk, through the sandbox's real sshd."""

import contextlib
import os
import shutil
import signal
from pathlib import Path

import pytest

from tests.helpers.sandbox.rig import HANGS_AT_4, STATE, assert_nothing_is_left, finish, on_nodes, pids_on, submitted
from tests.helpers.support import cli, events, eventually, program, simulate

SUBMIT = ("submit", "recipe.yaml", "--cluster=site", "--rehearse", "--json")


def sshd_sessions():
    found = []
    for pid in pids_on("login"):
        with contextlib.suppress(OSError):
            if Path(f"/proc/{pid}/cmdline").read_text().startswith("sshd: sbench"):
                found.append(int(pid))
    return found


def cut():
    sessions = sshd_sessions()
    assert sessions
    for pid in sessions:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


def far_side(login):
    (run,) = (login.home / "work dir" / "runs").iterdir()
    return run


@pytest.fixture
def on_login_path():
    """Puts a program first on the PATH of the login shell."""
    folder = STATE / "home/sbench/bin"
    yield lambda name, text: program(folder, name, text)
    shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture
def other_sshd(account):
    """Starts an sshd on port 2222 with other settings, and returns a function that counts its logins."""
    root = account("login", "root")

    def start(*options):
        check = root.program("check", """[ "$(tr -d '\\0')" = 123456 ]""")
        rules = f"auth required pam_exec.so expose_authtok {check}\n"
        root.write(
            "pam/sshd", rules + "".join(f"{kind} required pam_permit.so\n" for kind in ("auth", "account", "session"))
        )
        log = root.write("log", "")
        settings = [
            f"HostKey={STATE}/host_key",
            "ListenAddress=10.78.0.1:2222",
            "PidFile=none",
            "StrictModes=no",
            *options,
        ]
        script = 'mount --bind pam /etc/pam.d && exec /usr/sbin/sshd -D -f /dev/null "$@"'
        root.start("sh", "-c", script, "sh", "-E", log, *(f"-o{setting}" for setting in settings))
        eventually(lambda: "listening" in log.read_text())
        return lambda: log.read_text().count("Accepted")

    return start


def ssh_config(laptop, text):
    laptop.write(".ssh/config", text)
    laptop.cluster(ssh={"host": "site"})


def test_a_search_over_two_layouts_ends_with_the_laptop_gone(laptop, login):
    cliffs = {"wide": 6, "narrow": 2}
    variants = {name: simulate(f"curve=1:20:4/{at}:20:5/{at + 1}:20:60/12:20:70") for name, at in cliffs.items()}
    load = {"osl": 16, "concurrency": None, "requests": "${{ 3 * concurrency }}"}
    search = {"where": "tpot_p50_ms <= 30", "concurrency": {"max": 12}}
    run = laptop.submit({"load": load}, search=search, variants=variants, max_parallel=1)
    assert_nothing_is_left()
    assert len(events(far_side(login), "ended")) == 2 and not (run / "points").exists()
    found = laptop.cli("best", run, "--json").ok().json
    assert (found["best"]["variant"], found["best"]["concurrency"]) == ("wide", 6)
    assert [search["ending"] for search in found["searches"]] == ["limit", "outdone"]


def test_a_failed_point_is_rerun_tomorrow_and_the_fetched_run_reads_anywhere(laptop, login, tmp_path):
    assert laptop.run("sh", "-c", f"command -v sbatch || ls {login.home}").code != 0
    crashes = {"deployment.engine.env.SLURM_BENCH_SIMULATE": "fault=crash,at=4,once"}
    run = laptop.submit(HANGS_AT_4, crashes, options=("--rehearse", "--out=my runs/it's $one"))
    assert_nothing_is_left()
    for gone in (".config", ".local"):
        shutil.rmtree(laptop.home / gone)
    (laptop.home / "recipe.yaml").unlink()
    assert [p["state"] for p in laptop.cli("status", run, "--json").json["points"]] == [
        "succeeded",
        "failed",
        "succeeded",
    ]
    assert "illegal memory access" in laptop.cli("logs", run, "worker").ok().out
    laptop.cli("rerun", run, "--wait").ok()
    shutil.rmtree(far_side(login))
    laptop.cli("fetch", run).ok()
    shutil.copytree(run, tmp_path / "sent")
    done = cli("results", tmp_path / "sent", "--json").ok()
    assert [row["state"] for row in done.json] == ["succeeded"] * 3 and not done.err


def test_through_a_jump_host_named_in_an_included_file_to_a_tcsh_account(laptop, account):
    laptop.write(
        ".ssh/conf.d/site", "Host site\n HostName 10.78.0.1\n HostKeyAlias login\n User sbench-tcsh\n ProxyJump gate\n"
    )
    laptop.defaults["workdir"] = f"~/{account('login', 'sbench-tcsh').home.name}"
    ssh_config(laptop, "Include conf.d/*\nHost gate\n HostName login\n User sbench\n")
    assert len(laptop.results(laptop.submit())) == 1
    assert_nothing_is_left()


def test_a_proxy_command_is_used(laptop):
    proxy = f"ssh -F /dev/null -i {laptop.home}/.ssh/id_ed25519 -W login:%p sbench@login"
    ssh_config(laptop, f"Host site\n HostName nowhere\n HostKeyAlias login\n User sbench\n ProxyCommand {proxy}\n")
    assert "connected to login" in laptop.cli("doctor", "--cluster=site").ok().out


def askpass(laptop):
    helper = laptop.program("askpass", 'echo "$1" >>"$HOME/asked"; echo 123456')
    return {"SSH_ASKPASS": helper, "SSH_ASKPASS_REQUIRE": "force"}


def lock_key(laptop):
    (key := laptop.home / ".ssh/id_ed25519").chmod(0o600)
    laptop.run("/usr/bin/ssh-keygen", "-p", "-P", "", "-N", "123456", "-f", key).ok()


def test_a_passphrase_and_a_second_factor_are_asked_once_for_submit_wait_and_rsync(laptop, other_sshd):
    logins = other_sshd("UsePAM=yes", "AuthenticationMethods=publickey,keyboard-interactive")
    ssh_config(laptop, "Host site\n HostName login\n Port 2222\n HostKeyAlias login\n User sbench\n")
    lock_key(laptop)
    laptop.recipe()
    refused = laptop.cli(*SUBMIT)
    assert refused.code == 3 and "needs its passphrase" in refused.err
    done = laptop.cli(*SUBMIT, "--wait", **askpass(laptop)).ok()
    assert logins() == 1 and len((laptop.home / "asked").read_text().splitlines()) == 2 and "SFTP" not in done.err


def test_the_agent_holds_the_key(laptop):
    lock_key(laptop)
    script = 'ssh-add "$HOME/.ssh/id_ed25519" && SSH_ASKPASS= slurm-bench doctor --cluster=site'
    assert "connected to login" in laptop.run("ssh-agent", "sh", "-c", script, **askpass(laptop)).ok().out


def test_a_certificate_is_offered(laptop, other_sshd):
    laptop.run("/usr/bin/ssh-keygen", "-q", "-N", "", "-t", "ed25519", "-f", "ca").ok()
    other_sshd("AuthorizedKeysFile=none", f"TrustedUserCAKeys={laptop.home}/ca.pub", "AuthenticationMethods=publickey")
    ssh_config(laptop, "Host site\n HostName login\n Port 2222\n HostKeyAlias login\n User sbench\n")
    assert laptop.cli("doctor", "--cluster=site").code == 3
    laptop.run("/usr/bin/ssh-keygen", "-s", "ca", "-I", "test", "-n", "sbench", ".ssh/id_ed25519.pub").ok()
    laptop.cli("doctor", "--cluster=site").ok()


@pytest.mark.parametrize(
    ("ssh", "settings", "said"),
    [
        ({"host": "no-such-host"}, {}, "Cannot reach"),
        ({"port": 9}, {}, "refused"),
        ({"user": "nobody"}, {}, "refused our authentication"),
        ({"known_hosts": "~/empty"}, {}, "is unknown"),
        ({"known_hosts": "~/changed"}, {}, "ssh-keygen -R login"),
        ({}, {"workdir": "/usr/slurm-bench"}, "Cannot write to the workdir"),
        ({}, {"partition": "gpus"}, "nvalid partition"),
        ({}, {"cpus_per_gpu": 8, "memory_gb_per_gpu": 999}, "sbatch refused"),
    ],
)
def test_a_refusal_is_exit_3_with_its_cause_and_leaves_no_run(laptop, ssh, settings, said):
    laptop.write("empty", "")
    laptop.write("changed", "login " + (laptop.home / ".ssh/id_ed25519.pub").read_text())
    laptop.cluster(ssh={**laptop.defaults["ssh"], **ssh}, **settings)
    laptop.recipe()
    done = laptop.cli(*SUBMIT)
    assert done.code == 3 and said in done.err and len(done.err.splitlines()) <= 2, done.err
    assert not list(laptop.home.glob("runs/*")) and (laptop.home / "empty").read_text() == ""


@pytest.mark.parametrize("far_end", ["goes-on", "dies"])
def test_a_cut_during_submit_loses_no_job_and_submits_none_twice(laptop, login, on_login_path, far_end):
    # The second job is queued, but its id has not been written down when the cut comes.
    ending = "kill -9 $PPID" if far_end == "dies" else ":"
    on_login_path(
        "sbatch",
        f"""
        /usr/bin/sbatch "$@" || exit
        case $PWD in *-2) touch {login.home}/held; until [ -e {login.home}/go ]; do sleep 0.1; done; {ending};; esac""",
    )
    laptop.recipe(sweep={"deployment.engine.args.seed": [1, 2, 3, 4]})
    submitting = laptop.start("slurm-bench", *SUBMIT)
    eventually((login.home / "held").exists)
    cut()
    (login.home / "go").touch()
    done = finish(submitting)
    assert done.code == 3 and "Run the same command again" in done.err
    status = laptop.cli(*SUBMIT, "--wait").ok().json
    assert submitted(far_side(login)) == sorted(job["id"] for job in status["jobs"]) and len(status["jobs"]) == 4


def test_wait_fetches_as_it_goes_and_outlives_a_cut_and_secrets_show_nowhere(laptop, login):
    laptop.cluster(secrets=["HF_TOKEN"])
    laptop.env["HF_TOKEN"] = "hunter2-hunter2"
    run = laptop.submit(HANGS_AT_4, {"timeouts.stall": 8})
    waiting = laptop.start("slurm-bench", "wait", run, "--json")
    eventually(lambda: list(run.glob("points/*/*/result.json")))
    processes = on_nodes()
    worker = next(pid for pid, command in processes if "simulate" in command)
    assert "HF_TOKEN=hunter2" in Path(f"/proc/{worker}/environ").read_text() and "hunter2" not in str(processes)
    cut()
    assert [point["state"] for point in finish(waiting).json["points"]] == ["succeeded", "failed", "succeeded"]
    for path in (*run.rglob("*"), *far_side(login).rglob("*")):
        assert not path.stat().st_mode & 0o022 and (path.is_dir() or b"hunter2" not in path.read_bytes()), path


def test_a_cut_fetch_resumes_and_large_files_come_only_on_request(laptop, login, on_login_path):
    run = laptop.submit()
    laptop.results(run)
    content = os.urandom(6_000_000)
    (far_side(login) / "jobs/small/gpu.trace.json").write_bytes(content)
    assert laptop.cli("fetch", run, "--json").json["left"] == ["jobs/small/gpu.trace.json"]
    on_login_path("rsync", 'shift; exec /usr/bin/rsync --server --bwlimit=500 "$@"')
    fetching = laptop.start("slurm-bench", "fetch", run, "--large")
    eventually(lambda: [path for path in run.glob("jobs/small/.gpu*") if path.stat().st_size > 500_000])
    cut()
    assert finish(fetching).code == 3 and not (run / "jobs/small/gpu.trace.json").exists()
    have = (run / "jobs/small/.partial/gpu.trace.json").stat().st_size
    on_login_path("rsync", f'/usr/bin/rsync "$@" | tee {login.home}/sent')
    assert laptop.cli("fetch", run, "--large", "--json").ok().json["fetched"] == ["jobs/small/gpu.trace.json"]
    assert (run / "jobs/small/gpu.trace.json").read_bytes() == content
    assert (login.home / "sent").stat().st_size < len(content) - have / 2


def test_without_rsync_files_come_over_sftp(laptop):
    laptop.recipe()
    done = laptop.run(STATE / "laptop-bin/slurm-bench", *SUBMIT, "--wait", PATH="/nowhere").ok()
    assert "Fetching over SFTP" in done.err and events(Path(done.json["run"]), "ended")


def test_the_oldest_rsync_protocol_that_macos_speaks_works(laptop):
    laptop.recipe()
    laptop.program("rsync", 'exec /usr/bin/rsync --protocol=29 "$@"')
    done = laptop.cli(*SUBMIT, "--wait", PATH=f"{laptop.home}/bin:{STATE}/laptop-bin").ok()
    assert "SFTP" not in done.err and events(Path(done.json["run"]), "ended")


def test_a_sweep_of_any_size_takes_the_same_round_trips(laptop):
    laptop.cluster(options={"hold": True})
    trips = laptop.python(f"""
from slurm_bench.cluster.ssh.remote import Remote
calls, begin, counts = [], Remote.begin, []
Remote.begin = lambda *arguments: calls.append(1) or begin(*arguments)
for jobs in (1, 30):
    bench = sb.Benchmark.from_yaml({str(laptop.recipe())!r}).with_(sweep={{"deployment.engine.args.seed": range(jobs)}})
    sb.Cluster.load("site").submit(bench, rehearse=True)
    counts.append(len(calls))
print(counts)""")
    assert trips == [2, 4]


def test_ctrl_c_within_a_packet_does_not_spoil_the_connection_for_the_cancel(laptop):
    laptop.cluster(options={"hold": True})
    state, connections = laptop.python(f"""
import os, signal, time, paramiko
run = sb.Run.open({str(laptop.submit())!r})
run.status()
write, connect, connections = paramiko.Packetizer.write_all, paramiko.Transport.start_client, []
def interrupted(self, packet):
    paramiko.Packetizer.write_all = write
    os.kill(os.getpid(), signal.SIGINT)
    time.sleep(0.2)
    write(self, packet)
paramiko.Packetizer.write_all = interrupted
paramiko.Transport.start_client = lambda *given, **named: connections.append(1) or connect(*given, **named)
try:
    run.status()
except KeyboardInterrupt:
    print(json.dumps([run.cancel().state, len(connections)]))""")
    assert (state, connections) == ("cancelled", 0)


def test_cancel_connects_anew_if_the_connection_drops_under_it(laptop, login, on_login_path):
    laptop.cluster(options={"hold": True})
    run = laptop.submit()
    on_login_path("scancel", f'mkdir {login.home}/once || exec /usr/bin/scancel "$@"; kill -9 $PPID')
    assert laptop.cli("cancel", run, "--json").ok().json["state"] == "cancelled"


RED_HAT = "Match final all\n  Include /etc/crypto-policies/back-ends/openssh.config\n  GSSAPIAuthentication yes\n"


@pytest.mark.parametrize(
    "config",
    [
        "Host site\n HostName login\n User sbench\n" + RED_HAT,
        "Host site # the MI355X site\n HostName login # by its short name\n Port 22 # as usual\n User sbench\n",
        "Host=site\n HostName=login\nMatch host=login\n User = sbench\n",
        "Host other\n Include wrong\nHost site\n HostName login\n User sbench\n IdentityFile %d/.ssh/%n-%r\n",
    ],
    ids=["match-final-all", "trailing-comments", "key=value", "include-and-tokens"],
)
def test_the_settings_are_those_that_ssh_itself_reads(laptop, config):
    laptop.write(".ssh/wrong", "Host *\n User nobody\n")
    if "IdentityFile" in config:
        (laptop.home / ".ssh/id_ed25519").rename(laptop.home / ".ssh/site-sbench")
    ssh_config(laptop, config)
    assert "connected to login" in laptop.cli("doctor", "--cluster=site").ok().out


def test_settings_that_ssh_refuses_are_named_with_their_line(laptop):
    ssh_config(laptop, "Host site\n HostNam login\n")
    done = laptop.cli("doctor", "--cluster=site")
    assert done.code == 3 and "line 2" in done.err


def test_without_openssh_the_common_settings_are_still_read(laptop):
    ssh_config(laptop, "Host site\n HostName login\n User sbench\n")
    done = laptop.run(STATE / "laptop-bin/slurm-bench", "doctor", "--cluster=site", PATH="/nowhere")
    assert "connected to login" in done.ok().out


def test_a_running_control_master_carries_every_command_so_a_second_factor_is_asked_once(laptop, other_sshd):
    logins = other_sshd("UsePAM=yes", "AuthenticationMethods=keyboard-interactive", "Subsystem=sftp internal-sftp")
    socket = laptop.home.parent / f"master-{os.urandom(2).hex()}-%h"
    ssh_config(
        laptop, f"Host site\n HostName login\n Port 2222\n HostKeyAlias login\n User sbench\n ControlPath {socket}\n"
    )
    master = laptop.start("ssh", "-F", ".ssh/config", "-MN", "site", **askpass(laptop))
    eventually(Path(str(socket).replace("%h", "login")).exists)
    laptop.cluster(ssh={"host": "site"}, python="~/only-on-the-nodes")
    assert "connected to login" in laptop.cli("doctor", "--cluster=site").out
    laptop.cluster(ssh={"host": "site"})
    laptop.results(run := laptop.submit())
    shutil.rmtree(run / "points")
    laptop.program("rsync", "exit 127")
    assert "over SFTP" in laptop.cli("fetch", run, PATH=f"{laptop.home}/bin:{STATE}/laptop-bin").ok().err
    assert list(run.glob("points/*/*/result.json"))
    answer = laptop.python("""
with sb.Cluster.load("site").serve("recipe.yaml", rehearse=True) as endpoint:
    print(json.dumps(endpoint.chat("Hello", max_tokens=3)))""")
    assert len(answer.split()) == 3 and logins() == 1 and master.poll() is None
    laptop.stop()  # Its socket stays behind.
    assert "refused our authentication" in laptop.cli("doctor", "--cluster=site").err


def test_identity_agent_names_the_agent(laptop):
    (key := laptop.home / ".ssh/id_ed25519").chmod(0o600)
    socket = laptop.home.parent / f"agent-{os.urandom(2).hex()}"
    laptop.start("ssh-agent", "-D", "-a", socket)
    eventually(socket.exists)
    laptop.run("ssh-add", key, SSH_AUTH_SOCK=socket).ok()
    key.unlink()
    site = "Host site\n HostName login\n User sbench\n IdentitiesOnly yes\n IdentityFile ~/.ssh/id_ed25519.pub\n"
    ssh_config(laptop, f"{site} IdentityAgent {socket}\n")
    assert "connected to login" in laptop.cli("doctor", "--cluster=site").ok().out
    ssh_config(laptop, f"{site} IdentityAgent none\n")
    assert laptop.cli("doctor", "--cluster=site", SSH_AUTH_SOCK=socket).code == 3


@pytest.mark.parametrize(
    ("signed", "trusted", "said"),
    [
        (["-h", "-n", "login"], "@cert-authority log* {ca}", "connected to login"),
        (["-h", "-n", "other"], "@cert-authority * {ca}", "is for other"),
        (["-h", "-V", "-2d:-1d"], "@cert-authority * {ca}", "has expired"),
        (["-h"], "@cert-authority * {stranger}", "does not trust"),
        (["-h"], "@cert-authority * {ca}@revoked * {ca}", "does not trust"),
        (["-h"], "@cert-authority *.elsewhere {ca}", "is unknown"),
    ],
)
def test_a_host_certificate_holds_only_from_a_trusted_authority_for_that_host(
    laptop, other_sshd, signed, trusted, said
):
    laptop.run("/usr/bin/ssh-keygen", "-q", "-N", "", "-t", "ed25519", "-f", "ca").ok()
    laptop.write("host.pub", (STATE / "host_key.pub").read_text())
    laptop.run("/usr/bin/ssh-keygen", "-s", "ca", "-I", "test", *signed, "host.pub").ok()
    other_sshd(f"HostCertificate={laptop.home}/host-cert.pub")
    keys = {"ca": (laptop.home / "ca.pub").read_text(), "stranger": (laptop.home / ".ssh/id_ed25519.pub").read_text()}
    laptop.write(".ssh/known_hosts", trusted.format(**keys))
    laptop.cluster(ssh={"host": "sbench@login:2222"})
    done = laptop.cli("doctor", "--cluster=site")
    assert said in done.out + done.err and done.code == (0 if "connected" in said else 3)
