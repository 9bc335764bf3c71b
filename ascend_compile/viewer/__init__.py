"""What people read in a dump: listings, a summary, a comparison and the page. Nothing here imports torch.

A compilation leaves a `history` of its graph after each pass. `listing` prints one as Python. For the page,
`layers` finds that 64 layers are alike, `drawing` draws one before and after fusion, and `page.render` joins
that with the report. `folder` writes the files.
"""
