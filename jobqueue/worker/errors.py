class LaunchError(Exception):
    """A reason why workers cannot start, which reads better without a traceback."""
