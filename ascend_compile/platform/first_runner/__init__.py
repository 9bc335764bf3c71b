"""vLLM's first model runner, which the stable vllm-ascend uses. All that is particular to it is here.

That runner keeps its FULL graphs in a wrapper round the model, and captures each by a dummy run.

- `wrapper` observes each capture, and checks the arguments of each replay.
- `fusion` makes a dummy run into a rehearsal, and has the capture follow its plan.
- `recapture` drops the graphs after a weight has moved, and captures them again beside live requests.
"""
