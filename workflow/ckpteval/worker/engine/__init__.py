"""The engine: it batches a task's requests and runs them through a model.

Start with `plain`, whose ordinary forward passes are the reference. `tree`, `decoding`, `head` and
`kernels` are the fast paths, which compute the same numbers with less work. `language` uses a fast
path only if `selfcheck` has found that it matches the reference.
"""
