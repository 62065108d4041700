#cloud-config
# What an instance of the image needs in order to serve beyond itself. Put in the line
# that `kiln host new-key` prints. The instance makes its own certificate, and shows on
# its console the fingerprint for KILN_FINGERPRINT.
write_files:
  - path: /etc/kiln/node.toml
    append: true
    content: |
      operator_key_sha256 = "HASH"
      tls.certificate = "/etc/kiln/cert.pem"
      tls.key = "/etc/kiln/key.pem"
  - path: /etc/systemd/system/kiln.socket.d/listen.conf
    content: |
      [Socket]
      ListenStream=
      ListenStream=7070
runcmd:
  - >-
    openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -days 3650 -subj /CN=kiln
    -addext basicConstraints=CA:FALSE -addext "subjectAltName=DNS:$(hostname),IP:127.0.0.1"
    -keyout /etc/kiln/key.pem -out /etc/kiln/cert.pem
  - >-
    echo "Kiln's fingerprint is $(openssl pkey -in /etc/kiln/key.pem -pubout -outform DER | sha256sum | cut -c 1-64)"
    >/dev/console
  - systemctl daemon-reload
  - systemctl restart kiln.socket kiln.service
