"""Turns a row program into a Triton-Ascend kernel: into blocks, then into source, and then into a launch."""
