"""Measure jobqueue beside dask-jobqueue and the schedulers' own commands. See ``make bench``."""
