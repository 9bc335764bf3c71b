"""Reads what torch_npu's profiler measured on a real server, for `ascend-compile profile`.

`reading.read_profiles` gives each rank's launches. `findings.examine` says where one rank's time went, and
finds its steps and its repeating layer. `savings` prices what we would remove, and `factors` fits the time
model to that device. Nothing here imports torch or vLLM.
"""
