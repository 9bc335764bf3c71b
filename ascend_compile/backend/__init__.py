"""The pipeline, and the `torch.compile` entry point.

Dynamo graph -> ATen -> lift to our ops -> fuse -> lower to a device -> generate kernels -> plan memory
"""
