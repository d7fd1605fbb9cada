"""Runs a local model on one video and many queries, and pays for the video only once.

A prompt is thousands of video tokens followed by a short question. These words recur here:

- The *prefix* is the prompt up to the end of the video. All queries about a video share it.
- A *question* is the rest of the prompt: the tokens from the prefix to the start of the answer.
- A *completion* is a query with its answer.
- A *pass* is one call of the language model, and the *prefill* is the pass over the prefix.

Read the modules in this order:

    prefill     loads models, and opens a session on a video
    session     what every session offers: answers, log-probabilities and gradients
    plain       the slow reference, which calls the model's own `generate` and `forward`
    shared      the fast path, which runs the prefix once and reuses the layers' states
    passes      the passes of that path, which several short videos can share
    packing     lays completions side by side in one row, so that one pass scores them all
    attention   the attention of the prefill, and of such a row
    language    one pass through the layers, with whichever attention it is given
    decoding    generates answers, with the help of sequences, drafts and kv_cache

linear_attention and recurrent_cache serve the layers of Qwen3.5 that keep no keys. self_check
compares the fast paths with the plain one before a model uses them.
"""
