"""`ascend-compile plan`, which picks the capture sizes that pad observed traffic least.

`traffic` reads batch sizes from metrics or from a server's log, and `size_table` from a table. For steps
of 5, 11 and 27 tokens, `command` has `graph_capture/size_planner.py` choose those three, and prints the
flags that set them.
"""
