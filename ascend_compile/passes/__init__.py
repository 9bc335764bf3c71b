"""Rules and their driver. `rules.RULES` lists them in the order that they run."""
