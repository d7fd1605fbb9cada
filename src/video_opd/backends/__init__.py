"""The ways to reach a model: in this process, on a vLLM server, or behind a chat API."""
