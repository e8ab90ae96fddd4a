"""Our GSM8K task, scored by the real lm-eval on answers that we wrote."""

import json
import os
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.helpers.support import plan, tool, write_gsm8k

ANSWERS = {
    "apples": ("<think>Problem: as before.\nQuestion: is it #### 3? No.</think>\n#### 12", "12", 1),
    "beans": ("So that is\n**#### $1,200.00**", "1,200", 1),
    "cherries": ("#### -4", "-4", 1),
    "dates": ("#### 12\nOn second thought:\n#### 13", "12", 0),
    "eggs": ("It is 12.", "12", 0),
}
"""By what is asked about: the model's answer, the right one, and the score."""


class Model(BaseHTTPRequestHandler):
    def do_POST(self):
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        text = next(answer for topic, (answer, *_) in ANSWERS.items() if topic in asked["messages"][-1]["content"])
        for stop in asked["stop"]:
            text = text.partition(stop)[0]
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [{"index": 0, "message": {"content": text}}]}).encode())


@pytest.mark.needs("model")
def test_the_last_marked_number_counts_whatever_the_model_recited_before_it(tmp_path):
    problems = [{"question": topic, "answer": f"Count.\n#### {right}"} for topic, (_, right, _) in ANSWERS.items()]
    write_gsm8k(tmp_path, problems)
    (job,) = plan({"accuracy": {"task": "gsm8k_reasoning", "fewshot": 1}}).jobs
    process = next(process for process in job.processes if process["name"] == "accuracy-0")
    for name, text in process["files"].items():
        (tmp_path / name).write_text(text)
    with ThreadingHTTPServer(("127.0.0.1", 0), Model) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"127.0.0.1:{server.server_port}"
        argv = [word.replace("127.0.0.1:<<port:worker-0.http>>", address) for word in process["argv"][1:]]
        argv = [word.replace("<<path:out>>", str(tmp_path)) for word in argv]
        subprocess.run([tool("model/bin/lm_eval"), *argv], env={**os.environ, "HF_HUB_OFFLINE": "1"}, check=True)
        server.shutdown()
    samples = map(json.loads, next(tmp_path.rglob("samples_*.jsonl")).read_text().splitlines())
    scores = {sample["doc"]["question"]: sample["exact_match"] for sample in samples}
    assert scores == {topic: score for topic, (_, _, score) in ANSWERS.items()}
