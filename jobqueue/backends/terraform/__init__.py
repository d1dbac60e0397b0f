"""Jobs as machines, which OpenTofu or Terraform creates and destroys."""

from jobqueue.backends.terraform.cluster import TerraformCluster

__all__ = ["TerraformCluster"]
