"""List the words of random text prompts. Common tokenizers encode each word, with the space before it, as one token."""

from pathlib import Path

from slurm_bench.common import files

WORDS = """
the of and to in is that it for on with as was at by be this from or have an they which one you had not but what all
were when we there can your said each she do how their if will up other about out many then them these so some her
would make like him into time has look two more write go see number no way could people my than first water been call
who oil its now find long down day did get come made may part over new sound take only little work know place year
live me back give most very after thing our just name good man think say great where help through much before line
right too mean old any same tell boy follow came want show also around form three small set put end does another well
large must big even such because turn here why ask went men read need land home us move try kind hand again change off
play air away house point page letter mother answer found study still learn should world high every near add food own
below country plant last school father keep tree never start city earth eye light thought head under story saw left
""".split()  # noqa: SIM905


def write_tokenizer(folder: Path) -> None:
    """Write a Hugging Face tokenizer for the clients in a rehearsal. Like the simulator, it counts one token a word."""
    model = {"type": "WordLevel", "unk_token": "x", "vocab": {word: n for n, word in enumerate(["x", *WORDS])}}
    empty = dict.fromkeys(("truncation", "padding", "normalizer", "post_processor", "decoder"))
    tokenizer = {"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "WhitespaceSplit"}, "model": model}
    files.write_json(folder / "tokenizer.json", {**empty, **tokenizer})
    files.write_json(folder / "tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast"})
