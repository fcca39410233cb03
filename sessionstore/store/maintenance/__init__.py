"""Work on a whole store: verify, repair, rebuild, compact and back up."""
