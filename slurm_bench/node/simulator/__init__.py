"""Simulate vLLM, SGLang, TensorRT-LLM and ATOM for rehearsals, with their real command lines and HTTP APIs."""
