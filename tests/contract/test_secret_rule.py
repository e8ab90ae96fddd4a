"""What counts as a secret, what does not, and that taking one out changes nothing that runs."""

import json
import os
import subprocess

import pytest

import slurm_bench as sb
from slurm_bench import shipped
from slurm_bench.common.masking import Mask
from slurm_bench.contract import secret_references
from slurm_bench.plan import labels
from slurm_bench.spec.secrets import SecretCollector

HF = "hf_" + "aB3d" * 9
HEX = "0123456789abcdef" * 2
UUID = "3f2b8c1e-9d4a-4b7e-a1c5-0e6d2f9b8a74"


@pytest.mark.parametrize(
    ("data", "secrets"),
    [
        ({"env": {"HF_TOKEN": "abc"}}, {"HF_TOKEN": "abc"}),
        ({"env": {"AWS_SECRET_ACCESS_KEY": "/wJal+r/K7"}}, {"AWS_SECRET_ACCESS_KEY": "/wJal+r/K7"}),
        ({"env": {"DB_PASSWORD": 20240817}}, {"DB_PASSWORD": "20240817"}),
        ({"env": {"WANDB_KEY": "0123456789abcdef0123"}}, {"WANDB_KEY": "0123456789abcdef0123"}),
        ({"env": {"ANYTHING": HF}}, {"HF_TOKEN": HF}),
        ({"env": {"PIP_INDEX_URL": "https://me:p@ss@host/simple"}}, {"PIP_INDEX_URL_PASSWORD": "p@ss"}),
        ({"args": {"hf-token": "sesame"}}, {"HF_TOKEN": "sesame"}),
        ({"args": {"loader-config": {"s3": {"secretAccessKey": "sesame"}}}}, {"SECRET_ACCESS_KEY": "sesame"}),
        ({"args": {"header": ["Authorization: Bearer abc123def"]}}, {"BEARER_TOKEN": "abc123def"}),
        ({"deployment.engine.args": "--tp 2 --hf-token sesame"}, {"HF_TOKEN": "sesame"}),
        ({"sweep": {"deployment.engine.env.MY_TOKEN": ["one", "two"]}}, {"MY_TOKEN": "one", "MY_TOKEN_2": "two"}),
        ({"command": ["redis-server", "--requirepass", "sesame", "--port", "1"]}, {"REQUIREPASS": "sesame"}),
        ({"setup": ["export HF_TOKEN=sesame; ls"]}, {"HF_TOKEN": "sesame"}),
        ({"setup": ["export A_PASSWORD='pa$$ word'"]}, {"A_PASSWORD": "pa$$ word"}),
        ({"setup": ['hf auth login --token "sesame"']}, {"TOKEN": "sesame"}),
        ({"files": {"a.yaml": "host: x\npassword: swordfish\n"}}, {"PASSWORD": "swordfish"}),
        ({"files": {"a.json": json.dumps({"api_key": 'se"same'})}}, {"API_KEY": 'se"same'}),
        ({"env": {"MYSQL_PWD": "hunter2", "DB_PASS": "hunter3"}}, {"MYSQL_PWD": "hunter2", "DB_PASS": "hunter3"}),
        ({"env": {"SITE_KEY": UUID}}, {"SITE_KEY": UUID}),
        ({"env": {"WEIGHTS": "https://host/m?sv=2022&sig=ab%2Bcd01&sp=r"}}, {"WEIGHTS_SIGNATURE": "ab%2Bcd01"}),
        ({"setup": [f"git clone https://{HEX}@host/r.git"]}, {"SETUP_TOKEN": HEX}),
        ({"setup": ["curl -fsS -u me:sesame https://host"]}, {"PASSWORD": "sesame"}),
        ({"setup": ["docker login -u me -p 'se same' host"]}, {"PASSWORD": "se same"}),
        ({"setup": ['echo "sesame" | docker login -u me --password-stdin']}, {"PASSWORD": "sesame"}),
        ({"setup": [f"wandb login {HEX}"]}, {"WANDB_API_KEY": HEX}),
        ({"setup": ['curl -H "Authorization: Basic bWU6c2VzYW1l" https://host']}, {"AUTHORIZATION": "bWU6c2VzYW1l"}),
        ({"setup": [r'export A_PASSWORD="se\"sa\$me"']}, {"A_PASSWORD": 'se"sa$me'}),
        ({"files": {"netrc": "machine host login me password sesame\n"}}, {"PASSWORD": "sesame"}),
        ({"files": {"redis.conf": "port 1\nrequirepass sesame\n"}}, {"PASSWORD": "sesame"}),
        ({"files": {"a.yaml": "db:\n  password: my horse battery # old\n"}}, {"PASSWORD": "my horse battery"}),
        ({"files": {"a.ini": "[db]\r\npassword = my horse; battery\r\n"}}, {"PASSWORD": "my horse; battery"}),
        ({"files": {"a.py": 'os.environ["HF_TOKEN"] = "sesame"\n'}}, {"HF_TOKEN": "sesame"}),
    ],
)
def test_a_secret_is_taken_out_wherever_it_is_written(data, secrets):
    collector = SecretCollector()
    cleaned = collector.extract(data)
    assert collector.values == secrets
    assert secret_references.names_in(str(cleaned)) == list(secrets)
    assert SecretCollector().extract(cleaned) == cleaned


@pytest.mark.parametrize(
    "data",
    [
        {"env": {"HF_HUB_DISABLE_IMPLICIT_TOKEN": "1", "SGLANG_MAX_DISPATCH_TOKEN": 131072, "USE_API_KEY": "true"}},
        {"env": {"HF_TOKEN_PATH": "/x/token", "GOOGLE_APPLICATION_CREDENTIALS": "~/a.json", "UCX_IB_PKEY": "0x7fff"}},
        {"env": {"TOKENIZERS_PARALLELISM": "false", "HF_TOKEN": None, "MY_TOKEN": ""}},
        {"args": {"think-end-token": "done", "eos_token": "END", "image-token": "<image>", "tokenizer": "org/tok"}},
        {"args": {"max-num-batched-tokens": 8192, "hf-token": True, "quantization": "per_token", "cache-key": "a"}},
        {"env": {"PASS_CONFIG": "fuse_allreduce_rms_fp8", "FUSION_PASS": "fuse_allreduce_rms_fp8", "CACHE_KEY": HEX}},
        {"env": {"RUN_KEY": "qwen3-8b-fp8-tp8-20261230", "GOOGLE_APPLICATION_CREDENTIALS": "creds/sa.json"}},
        {"setup": ["mkdir -p /scratch/cache", "curl -u me:$PW https://host", 'echo "$PW" | login --password-stdin']},
        {"setup": ['export MY_TOKEN="prefix-$SUFFIX"', "wandb login --verify", "git clone ssh://git@host/r.git"]},
        {"files": {"notes.txt": "password resets are done by the administrators\n"}},
        {"files": {"a.py": 'indent = "        "\n'}, "setup": ["PADDING='        '"]},
        {"command": ["serve", "--no-token", "--port", "1"]},
        {"setup": ['export HF_TOKEN="$(cat ~/token)"', "login --token $HF_TOKEN", "git clone https://u:$PW@host/x"]},
        {"files": {"a.py": "token = sample(logits)\ndef f(api_key: Optional[str], token=hf_token): pass\n"}},
        {"files": {"fix.patch": "+    password = args.password\n+    next_token = 'abcdefgh'\n"}},
        {"image": "registry:5000/org/engine@sha256:" + "ab12" * 16, "models": {"org/my-token": "org/other"}},
    ],
)
def test_an_ordinary_setting_is_no_secret(data):
    assert SecretCollector().extract(data) == data


@pytest.mark.parametrize("name", shipped.recipes())
def test_no_shipped_recipe_is_taken_to_hold_a_secret(name):
    data = sb.Benchmark.from_yaml(name).to_dict()
    assert SecretCollector().extract(data) == data


def test_a_secret_that_is_written_as_a_variable_refers_to_that_variable():
    cleaned = SecretCollector().extract({"HF_TOKEN": "${TEAM_TOKEN}", "OTHER": "$HOME"})
    assert cleaned == {"HF_TOKEN": "<<secret:TEAM_TOKEN>>", "OTHER": "$HOME"}


def test_a_known_secret_is_found_where_no_name_gives_it_away():
    data = {"setup": ["login 0123456789abcdef0123"], "env": {"MY_TOKEN": "0123456789abcdef0123"}}
    collector = SecretCollector()
    collector.learn(data)
    assert collector.extract(data)["setup"] == ["login <<secret:MY_TOKEN>>"]


@pytest.mark.parametrize(
    "assignment", ["A_TOKEN=sesame", "A_TOKEN='it\"s $(id) me'", 'A_TOKEN="it\'s me"', r'A_TOKEN="a\"b\$c\d"']
)
def test_a_shell_reads_a_line_as_it_was_written(assignment):
    line, collector = f'{assignment}; echo "$A_TOKEN"', SecretCollector()
    script = "eval " + secret_references.shell_script(collector.extract(line, "setup"))
    env = secret_references.carriers(collector.values)
    assert env and subprocess.check_output(["sh", "-c", script], env=env) == subprocess.check_output(["sh", "-c", line])


@pytest.mark.parametrize(
    "line",
    [
        "printf %s <<secret:A>>",
        "printf %s '<<secret:A>>'",
        'printf %s "<<secret:A>>"',
        '# It\'s a comment.\nX=<<secret:A>>; printf %s "$X"',
        "printf %s \"$(printf %s '<<secret:A>>')\"",
        ": \\' \"'\" '\"' '\\'; (printf %s <<secret:A>>)",
        "cat <<'END' | tr -d '\\n'\n<<secret:A>>\nEND",
        "cat >/dev/null <<END\nit's\nEND\nprintf %s <<secret:A>>",
    ],
)
def test_a_secret_stays_text_wherever_a_shell_line_refers_to_it(line):
    value = "a  b'c\"d$HOME $(exit 1)&e;*\\n"
    command = ["/bin/sh", "-c", "eval " + secret_references.shell_script(line)]
    env = {"PATH": os.defpath, **secret_references.carriers({"A": value})}
    assert subprocess.check_output(command, env=env, text=True) == value


def test_a_password_that_is_a_plain_word_damages_no_record():
    record = {"id": "nightly-c1-ab", "state": "succeeded", "error": {"kind": "unknown", "message": "not nightly"}}
    masked = Mask(["nightly", "succeeded"]).values(record)
    assert masked == {**record, "error": {"kind": "unknown", "message": "not [secret]"}}


def test_a_sweep_over_a_secret_is_labelled_with_its_variables():
    shown = labels.shortened("deployment.engine.env.MY_TOKEN", ["<<secret:MY_TOKEN>>", "<<secret:MY_TOKEN_2>>"])
    assert shown == ["$MY_TOKEN", "$MY_TOKEN_2"]


def test_a_notebook_shows_no_secret_of_a_recipe_or_a_cluster():
    cluster = sb.Cluster(env={"WANDB_API_KEY": "sesame"}, setup=["export HF_TOKEN=sesame"])
    engine = sb.VLLM(args={"hf-token": "sesame"})
    assert "sesame" not in repr(cluster) + cluster._repr_html_() + repr(sb.Aggregated(model="m", engine=engine))
