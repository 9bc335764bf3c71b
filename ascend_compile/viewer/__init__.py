"""What people read in a dump: listings, a summary, a comparison and the page. Nothing here imports torch."""
