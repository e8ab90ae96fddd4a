"""A stand-in for vLLM and SGLang that takes their argv and speaks their HTTP API."""
