#cloud-config
# What an instance of the image needs in order to serve beyond itself. Put in the line
# that `kiln host new-key` prints, and add [tls] unless the network is private.
write_files:
  - path: /etc/kiln/node.toml
    append: true
    content: |
      operator_key_sha256 = "HASH"
  - path: /etc/systemd/system/kiln.socket.d/listen.conf
    content: |
      [Socket]
      ListenStream=
      ListenStream=7070
runcmd:
  - systemctl daemon-reload
  - systemctl restart kiln.socket kiln.service
