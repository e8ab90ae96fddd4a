"""Run Python blocks as a notebook runs cells. Each line of input is a block, and each line of output its outcome."""

import ast
import contextlib
import io
import json
import sys
import traceback


def run(source, names):
    body = ast.parse(source).body
    last = body.pop() if isinstance(body[-1], ast.Expr) else None
    exec(compile(ast.Module(body, []), "<block>", "exec"), names)
    if last and (value := eval(compile(ast.Expression(last.value), "<block>", "eval"), names)) is not None:
        print(repr(value))


if __name__ == "__main__":
    names = {"__name__": "__main__"}
    for line in sys.stdin:
        error = None
        with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.redirect_stderr(io.StringIO()) as log:
            try:
                run(json.loads(line), names)
            except Exception:
                error = log.getvalue() + traceback.format_exc()
        print(json.dumps({"printed": printed.getvalue(), "error": error}), flush=True)
