"""What each engine, router, KV transfer, MoE backend, client, runtime and GPU type needs. All of it is pure."""
