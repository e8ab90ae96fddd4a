"""This layer defines what the user describes, as frozen models, and reads them from recipes and cluster files."""
