"""This package counts the GPU memory that a model takes. docs/methods/memory.md gives the method.

`families.py` reads a config.json, `architecture.py` lists the layers that it describes, `quantization.py` says how many
bits each weight has, and `model.py` reconciles those with the checkpoint's size. `engine.py` is the interface through
which an engine says how it shards the weights and sizes its KV cache.
"""
