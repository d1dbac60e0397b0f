# A module for TerraformCluster whose "machine" is a process on this host. It needs no provider.

variable "name" {
  description = "Set by the cluster: unique for each machine."
  type        = string
}

variable "startup_script" {
  description = "Set by the cluster: a bash script to run once on the machine."
  type        = string
  sensitive   = true
}

variable "create_seconds" {
  description = "How long the machine takes to create."
  type        = number
  default     = 0

  validation {
    condition     = var.create_seconds >= 0
    error_message = "A machine cannot be created in less than no time."
  }
}

# Terraform skips the destroy provisioner of a resource whose creation failed or was interrupted.
# So one resource, whose creation cannot fail, stops the process, and another starts it.
resource "terraform_data" "machine" {
  input = var.name

  provisioner "local-exec" {
    when    = destroy
    command = "bash ${path.module}/machine.sh stop"
  }
}

resource "terraform_data" "boot" {
  input = terraform_data.machine.output

  provisioner "local-exec" {
    command = "sleep ${var.create_seconds} && bash ${path.module}/machine.sh start"
    # Any user can read a command line, but not an environment.
    environment = { STARTUP_SCRIPT = var.startup_script }
  }
}
