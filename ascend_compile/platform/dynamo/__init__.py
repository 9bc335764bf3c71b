"""The adapter between vLLM's torch.compile code and our compiler. No other part of serving needs that code.

vLLM cuts a model at each attention call, and hands every piece to `adapter.AscendCompiler.compile`. That
marks which inputs are weights, and which only stand in for one (`absent_weights`). It then gives the piece to
the Dynamo front end, and the program back to vLLM.
"""
