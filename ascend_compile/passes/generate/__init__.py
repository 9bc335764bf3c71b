"""Groups the row-wise launches that the rules leave, and puts one generated kernel in place of each group."""
