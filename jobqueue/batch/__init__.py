"""Talk to a batch system: run its commands, gather them into bulks, and clean up after a kill."""
