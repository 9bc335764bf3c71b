"""What the user asked for, and what becomes of it, before any graph exists."""
