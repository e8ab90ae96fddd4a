"""This package describes the software that a job runs: engines, routers, clients, backends and container runtimes.

A recipe's models in `spec/` say what the user wants. For each of them, a `...Stack` class here says how to start that
program and which settings it rejects. All of it is pure, and `plan/` puts the pieces together.
"""
