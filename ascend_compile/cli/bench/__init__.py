"""`ascend-compile bench`, which times our levels against the platform's own compiler.

`command` starts an engine for each contender, checks its logits against -O0's, and has them take turns, so
that a noisy minute slows all alike. `result` holds the figures, and writes the file, the tables and the
chart. `--compare` reads such a file back.
"""
