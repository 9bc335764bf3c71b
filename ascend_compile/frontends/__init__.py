"""The two ways in which a model's work reaches the compiler.

    dynamo/    takes the graphs that torch.compile traces: whole functions, or vLLM's pieces
    capture/   records a forward while vLLM captures it, and so also sees inside attention and MoE

Each makes a `backend.job.Job`, and gets a `backend.program.Program` back. Neither imports the other.

At -O3 they run in turn. Dynamo's turns a Qwen3 layer's QK norms and RoPE into one kernel. Capture's then
finds the KV cache write inside the attention op, and joins it to that kernel.
"""
