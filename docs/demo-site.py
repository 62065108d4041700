"""The site that demo.sh calls with a secret. Usage: demo-site.py CERTIFICATE KEY

It listens on loopback and prints two ports. On the first, HTTPS logs and echoes each
request's Authorization header, at /slow after 15 s. On the second, DNS gives 127.0.0.1 for every name.
"""
import http.server
import socketserver
import ssl
import struct
import sys
import threading
import time


class Echo(http.server.BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        line = f"Authorization: {self.headers['Authorization']}\n".encode()
        print(line.decode(), end="", file=sys.stderr, flush=True)
        if self.path == "/slow":
            time.sleep(15)
        self.send_response(200)
        self.send_header("Content-Length", str(len(line)))
        self.end_headers()
        self.wfile.write(line)

    def log_message(self, format: str, *args: object) -> None:
        pass


class Names(socketserver.BaseRequestHandler):
    def handle(self) -> None:
        query, connection = self.request
        question = query[12 : query.index(0, 12) + 5]
        wants_ipv4 = question[-4:-2] == b"\0\1"
        reply = query[:2] + struct.pack(">5H", 0x8180, 1, wants_ipv4, 0, 0) + question
        if wants_ipv4:
            reply += struct.pack(">3HIH4B", 0xC00C, 1, 1, 60, 4, 127, 0, 0, 1)
        connection.sendto(reply, self.client_address)


tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
tls.load_cert_chain(*sys.argv[1:])
https = socketserver.ThreadingTCPServer(("127.0.0.1", 0), Echo)
https.socket = tls.wrap_socket(https.socket, server_side=True, do_handshake_on_connect=False)
dns = socketserver.UDPServer(("127.0.0.1", 0), Names)
print(https.server_address[1], dns.server_address[1], flush=True)
threading.Thread(target=dns.serve_forever, daemon=True).start()
try:
    https.serve_forever()
except KeyboardInterrupt:
    pass
