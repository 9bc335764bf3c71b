"""Schedules a whole fused forward: what goes on a second stream, and which weight is fetched when.

Take a MoE layer that runs `router, dispatch, experts, combine, shared expert, all-reduce`, and then a matmul:

1. `step.Listener` hears one run, and gives a graph of its launches and of what each depends on.
2. `overlap` finds that the shared expert needs nothing after the router's input, and puts it beside them.
3. `prefetch` finds that the memory is idle during the all-reduce, and fetches the matmul's weight there.
4. In a capture, `scheduler.Scheduler` does both. It trusts neither, and works out each wait by itself.

`gathers` needs no schedule. `frontends/capture/tuning` races whole graphs, to see which schedule pays.
"""
