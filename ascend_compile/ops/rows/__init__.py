"""Row programs: what a generated kernel does to one token's row, as plain data."""
