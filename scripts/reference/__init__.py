"""Generate the pages of docs/reference from the code. `python -m scripts.reference` renews them."""
