# NEVER RUN. This template has been checked only by `packer validate`.
#
# Debian's AMI plus the Kiln package. Any instance type can build the image. Run it on a
# metal one, such as m6i.metal, which has KVM.

variable "deb" {
  type        = string
  description = "The package, from `make deb`."
}

variable "region" {
  type    = string
  default = "us-east-1"
}

variable "instance_type" {
  type    = string
  default = "m6i.large"
}

source "amazon-ebs" "kiln" {
  region        = var.region
  instance_type = var.instance_type
  ami_name      = "kiln-{{ timestamp }}"
  ena_support   = true

  source_ami_filter {
    owners      = ["136693071363"] # Debian
    most_recent = true
    filters = {
      name                = "debian-13-amd64-*"
      root-device-type    = "ebs"
      virtualization-type = "hvm"
    }
  }

  launch_block_device_mappings {
    device_name           = "/dev/xvda"
    volume_size           = 20
    volume_type           = "gp2"
    delete_on_termination = true
  }

  ssh_username              = "admin"
  ssh_clear_authorized_keys = true
}

build {
  sources = ["source.amazon-ebs.kiln"]

  provisioner "file" {
    source      = var.deb
    destination = "/tmp/kiln.deb"
  }

  provisioner "shell" {
    script          = "${path.root}/../provision"
    execute_command = "sudo sh {{ .Path }}"
  }
}
