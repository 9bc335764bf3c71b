"""The engines that the commands drive, each in a child process. Serving imports nothing from here.

`cli/remote.py` builds one by its name, such as `verify:VerifiedEngine`. `flags` reads the user's vLLM flags,
and `engine.OfflineEngine` starts the engine and runs it one batch at a time. What must happen inside a rank,
such as turning one graph off, is in a `_worker` module. `weightless/` needs only a model's config.
"""
