"""`verdicts.py ENGINE FILE`, in the engine's own Python: what its request models and its parser refuse.

FILE has `requests`, as routes and bodies, and `commands`. It is replaced by the same keys with true for each refusal.
"""

import argparse
import contextlib
import io
import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace


def vllm():
    import vllm.platforms
    from vllm.platforms.cpu import CpuPlatform

    vllm.platforms.current_platform = CpuPlatform()  # The parser cannot be built until it knows a device.
    from vllm.entrypoints.launchers.cli_args import make_arg_parser
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
    from vllm.entrypoints.openai.completion.protocol import CompletionRequest
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    def read(path, body):
        request = (ChatCompletionRequest if "chat" in path else CompletionRequest).model_validate(body)
        request.to_sampling_params(16 if request.max_tokens is None else request.max_tokens, {})

    parser = make_arg_parser(FlexibleArgumentParser())
    return read, lambda argv: parser.parse_args(["model", *argv])


def sglang():
    from sglang.srt.entrypoints.openai.protocol import ChatCompletionRequest, CompletionRequest
    from sglang.srt.entrypoints.openai.serving_completions import OpenAIServingCompletion
    from sglang.srt.sampling.sampling_params import SamplingParams
    from sglang.srt.server_args import ServerArgs

    def read(path, body):
        if path == "/generate":
            sampling = body["sampling_params"]
        elif "chat" in path:
            sampling = ChatCompletionRequest(**body).to_sampling_params([], {})
        else:
            sampling = OpenAIServingCompletion._build_sampling_params(SimpleNamespace(), CompletionRequest(**body))
        SamplingParams(**sampling).verify(32_000)

    parser = argparse.ArgumentParser()
    ServerArgs.add_cli_args(parser)
    return read, lambda argv: parser.parse_args(["--model-path", "model", *argv])


def refuses(check, *arguments):
    try:
        with contextlib.redirect_stderr(io.StringIO()):
            check(*arguments)
    except (Exception, SystemExit):
        return True
    return False


if __name__ == "__main__":
    read, parse = {"vllm": vllm, "sglang": sglang}[sys.argv[1]]()
    argparse.ArgumentParser.format_usage = lambda parser: ""  # Formatting it takes longer than parsing.
    file = Path(sys.argv[2])
    probes = json.loads(file.read_text())
    requests = [refuses(read, path, body) for path, body in probes["requests"]]
    commands = [refuses(parse, argv) for argv in probes["commands"]]
    file.write_text(json.dumps({"requests": requests, "commands": commands}))
    os._exit(0)
