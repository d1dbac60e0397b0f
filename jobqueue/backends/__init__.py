"""One file for each scheduler, and the loader that finds them and plug-ins."""
