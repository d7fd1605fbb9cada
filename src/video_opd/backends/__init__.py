"""Teachers: loaded here or served by vLLM, and each for the samples that are routed to it."""
