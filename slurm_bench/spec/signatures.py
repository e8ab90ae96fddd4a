"""Give each spec the constructor that type checkers should see.

A checker would derive a constructor from the types that the fields hold, and so refuse `concurrency=[4, 16]`. Each spec
therefore turns that off with `init=False`, and inherits its constructor from its namesake in `signatures.pyi`.
`python -m scripts.signatures` generates that file from the fields. At run time, the namesakes vanish from the bases.
"""


class _NoBase:
    def __mro_entries__(self, _: object) -> tuple[()]:
        return ()


def __getattr__(name: str) -> _NoBase:
    if name.startswith("_"):
        raise AttributeError(name)
    return _NoBase()
