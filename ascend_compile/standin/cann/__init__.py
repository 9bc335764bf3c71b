"""CANN's C interface: memory, streams, events, graphs, collectives and launches.

`abi.connect` is the entry point. When torch_npu calls `aclrtRecordEvent`, `../c/library.c` hands the call's
registers to `abi`, which decodes them by the annotations of the function of that name in `events`. That
queues a task on one of the `streams`, or adds it to the open capture in `graphs`. An aclnn call has no
function of its own: `launch` plans it from its `kernel` declaration, and `clock` prices it.
"""
