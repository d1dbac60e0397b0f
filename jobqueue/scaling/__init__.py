"""Keep the jobs that exist in step with those that are wanted."""
