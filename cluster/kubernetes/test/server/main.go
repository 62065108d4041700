// Command server is a test's workload: gRPC's health service on port 9090, and a WebSocket that echoes on 8080.
package main

import (
	"log"
	"net"
	"net/http"

	"github.com/gorilla/websocket"
	"google.golang.org/grpc"
	"google.golang.org/grpc/health"
	"google.golang.org/grpc/health/grpc_health_v1"
)

func main() {
	go func() { log.Fatal(http.ListenAndServe(":8080", http.HandlerFunc(echo))) }()
	listener, err := net.Listen("tcp", ":9090")
	if err != nil {
		log.Fatal(err)
	}
	server := grpc.NewServer()
	grpc_health_v1.RegisterHealthServer(server, health.NewServer())
	log.Fatal(server.Serve(listener))
}

func echo(w http.ResponseWriter, r *http.Request) {
	socket, err := (&websocket.Upgrader{}).Upgrade(w, r, nil)
	if err != nil {
		return
	}
	defer socket.Close()
	if kind, message, err := socket.ReadMessage(); err == nil {
		_ = socket.WriteMessage(kind, message)
	}
}
