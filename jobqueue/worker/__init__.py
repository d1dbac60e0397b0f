"""What runs on a compute node.

This package is copied into the cluster's folder as a zip application, so it imports only
``distributed``, its dependencies and the standard library, and itself only by relative imports.
"""
