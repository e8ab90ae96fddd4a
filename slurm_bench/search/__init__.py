"""The search for the highest load that meets an SLO. Start reading at `searcher.py`."""
