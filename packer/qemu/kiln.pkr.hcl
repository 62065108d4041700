# Debian's cloud image plus the Kiln package, as a qcow2 disk. ../build runs this.

variable "deb" {
  type        = string
  description = "The package, from `make deb`."
}

variable "seed" {
  type        = string
  description = "A folder with cloud-init's seed.iso, and the key that it lets in."
}

variable "image" {
  type    = string
  default = "https://cloud.debian.org/images/cloud/trixie/latest/debian-13-genericcloud-amd64.qcow2"
}

variable "image_checksum" {
  type    = string
  default = "file:https://cloud.debian.org/images/cloud/trixie/latest/SHA512SUMS"
}

variable "output" {
  type    = string
  default = "dist/packer"
}

variable "accelerator" {
  type        = string
  default     = "kvm"
  description = "tcg where there is no usable KVM."
}

variable "offline" {
  type        = bool
  default     = true
  description = "Keeps the machine off the network while it is built."
}

source "qemu" "kiln" {
  iso_url          = var.image
  iso_checksum     = var.image_checksum
  disk_image       = true
  disk_size        = "20G"
  format           = "qcow2"
  output_directory = var.output
  vm_name          = "kiln.qcow2"

  accelerator = var.accelerator
  memory      = 1024
  headless    = true
  boot_wait   = "1s"
  qemuargs = [
    ["-netdev", "user,id=user.0,restrict=${var.offline ? "on" : "off"},hostfwd=tcp:127.0.0.1:{{ .SSHHostPort }}-:22"],
    ["-serial", "file:${var.seed}/console.log"],
    ["-device", "virtio-net,netdev=user.0"],
    ["-device", "virtio-rng-pci"],
    # Not cd_files: the cloud kernel has no driver for an IDE drive. The high address
    # keeps the firmware from booting this disk.
    ["-blockdev", "driver=file,node-name=seed,read-only=on,filename=${var.seed}/seed.iso"],
    ["-device", "virtio-blk-pci,drive=seed,addr=0x10"],
  ]

  ssh_username           = "packer"
  ssh_private_key_file   = "${var.seed}/key"
  ssh_timeout            = "20m"
  ssh_handshake_attempts = 1000

  shutdown_command = "sudo sh -c 'userdel --force --remove packer; rm -f /etc/sudoers.d/90-cloud-init-users; systemctl poweroff'"
  shutdown_timeout = "10m"
}

build {
  sources = ["source.qemu.kiln"]

  provisioner "file" {
    source      = var.deb
    destination = "/tmp/kiln.deb"
  }

  provisioner "shell" {
    script          = "${path.root}/../provision"
    execute_command = "sudo sh {{ .Path }}"
  }
}
