"""`ascend-compile doctor`, which says whether a model will serve on this machine.

`machine` finds the versions, and tries every kernel on its examples. With a model, `command` also starts
it, sends it overlapping requests, and lists the self-check's verdicts at its shapes. A wrong kernel, or a
request that does not finish, gives exit status 1.
"""
