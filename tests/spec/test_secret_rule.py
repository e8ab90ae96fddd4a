"""What counts as a secret, what does not, and that taking one out changes nothing that runs."""

import json
import subprocess

import pytest

import slurm_bench as sb
from slurm_bench import shipped
from slurm_bench.contract import secret_references
from slurm_bench.spec.secrets import SecretCollector

HF = "hf_" + "aB3d" * 9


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
        ({"files": {"a.py": 'os.environ["HF_TOKEN"] = "sesame"\n'}}, {"HF_TOKEN": "sesame"}),
    ],
)
def test_a_secret_is_taken_out_wherever_it_is_written(data, secrets):
    collector = SecretCollector()
    cleaned = collector.withdraw(data)
    assert collector.values == secrets
    assert secret_references.names_in(str(cleaned)) == list(secrets)
    assert SecretCollector().withdraw(cleaned) == cleaned


@pytest.mark.parametrize(
    "data",
    [
        {"env": {"HF_HUB_DISABLE_IMPLICIT_TOKEN": "1", "SGLANG_MAX_DISPATCH_TOKEN": 131072, "USE_API_KEY": "true"}},
        {"env": {"HF_TOKEN_PATH": "/x/token", "GOOGLE_APPLICATION_CREDENTIALS": "~/a.json", "UCX_IB_PKEY": "0x7fff"}},
        {"env": {"TOKENIZERS_PARALLELISM": "false", "HF_TOKEN": None, "MY_TOKEN": ""}},
        {"args": {"think-end-token": "done", "eos_token": "END", "image-token": "<image>", "tokenizer": "org/tok"}},
        {"args": {"max-num-batched-tokens": 8192, "hf-token": True, "quantization": "per_token", "cache-key": "a"}},
        {"command": ["serve", "--no-token", "--port", "1"]},
        {"setup": ['export HF_TOKEN="$(cat ~/token)"', "login --token $HF_TOKEN", "git clone https://u:$PW@host/x"]},
        {"files": {"a.py": "token = sample(logits)\ndef f(api_key: Optional[str], token=hf_token): pass\n"}},
        {"files": {"fix.patch": "+    password = args.password\n+    next_token = 'abcdefgh'\n"}},
        {"image": "registry:5000/org/engine@sha256:" + "ab12" * 16, "models": {"org/my-token": "org/other"}},
    ],
)
def test_an_ordinary_setting_is_no_secret(data):
    assert SecretCollector().withdraw(data) == data


@pytest.mark.parametrize("name", shipped.recipes())
def test_no_shipped_recipe_is_taken_to_hold_a_secret(name):
    data = sb.Benchmark.from_yaml(name).to_dict()
    assert SecretCollector().withdraw(data) == data


def test_a_secret_that_is_written_as_a_variable_refers_to_that_variable():
    cleaned = SecretCollector().withdraw({"HF_TOKEN": "${TEAM_TOKEN}", "OTHER": "$HOME"})
    assert cleaned == {"HF_TOKEN": "<<secret:TEAM_TOKEN>>", "OTHER": "$HOME"}


def test_a_known_secret_is_found_where_no_name_gives_it_away():
    data = {"setup": ["login 0123456789abcdef0123"], "env": {"MY_TOKEN": "0123456789abcdef0123"}}
    collector = SecretCollector()
    collector.learn(data)
    assert collector.withdraw(data)["setup"] == ["login <<secret:MY_TOKEN>>"]


@pytest.mark.parametrize("assignment", ["A_TOKEN=sesame", "A_TOKEN='it\"s $(id) me'", 'A_TOKEN="it\'s me"'])
def test_a_shell_reads_a_line_as_it_was_written(assignment):
    line, collector = f'{assignment}; echo "$A_TOKEN"', SecretCollector()
    script = "eval " + secret_references.shell_word(collector.withdraw(line))
    env = secret_references.carriers(collector.values)
    assert env and subprocess.check_output(["sh", "-c", script], env=env) == subprocess.check_output(["sh", "-c", line])


def test_a_notebook_shows_no_secret_of_a_recipe_or_a_cluster():
    cluster = sb.Cluster(env={"WANDB_API_KEY": "sesame"}, setup=["export HF_TOKEN=sesame"])
    engine = sb.VLLM(args={"hf-token": "sesame"})
    assert "sesame" not in repr(cluster) + cluster._repr_html_() + repr(sb.Aggregated(model="m", engine=engine))
