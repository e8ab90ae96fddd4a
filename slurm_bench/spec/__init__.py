"""What the user describes: frozen models, and the recipes and cluster files that hold them."""
