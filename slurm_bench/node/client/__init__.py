"""The built-in load generator, and the readers that turn other clients' output into the same per-request records.

`service.py` is the main process. It splits a load into shards and forks one `Driver` for each. A driver asks a
`Traffic` what to send next, gets the request body from a prompt source, and reads each response with a `Stream`.
"""
