"""Lists what an upgrade of vLLM breaks in a plugin. It reads both as source, and runs neither.

Each release is judged alone: `uses` notes how every use of vLLM fares in it. A step's findings are the uses
that fare worse than in the release before, so what static analysis cannot see cancels out.
"""
