"""Clusters in other processes: start one, find it, drive it, and clean up after it."""
