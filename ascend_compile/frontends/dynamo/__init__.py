"""The front end for the graphs that torch.compile traces.

`torch_compile.ascend` is the backend of that name. vLLM comes in through `platform/dynamo/` instead.

Take `torch.compile(lambda x, w: F.rms_norm(x + x, [64], w, 1e-6), backend="ascend")`:

1. `piece.PieceJob` holds Dynamo's graph. `fingerprint` names it for the cache.
2. `admission` finds only plain tensors in it, and no switch of a mode. Otherwise it would run unchanged.
3. `tracing` gives the ATen graph, which the compiler turns into one launch.
4. `replayer` runs the first call as it is, captures the second, and replays from then on.
"""
