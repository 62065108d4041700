// Package sshd is an SSH server for one connection, which does its work in a sandbox by calls to
// the API. It runs on the user's machine as ssh's ProxyCommand, so the sandbox needs no sshd and
// the node no port. It asks for no login: the API key is the user's credential.
package sshd

import (
	"context"
	"io"
	"net"
	"slices"
	"sync"

	"golang.org/x/crypto/ssh"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/guest/protocol"
)

// DefaultUser is the login name that stands for the sandbox's default user.
const DefaultUser = "default"

// A target is where a connection's channels lead.
type target struct {
	client        *api.Client
	sandbox, user string
}

// Serve returns when the client has left, and all of its sessions have ended.
func Serve(ctx context.Context, conn net.Conn, hostKey ssh.Signer, c *api.Client, sandbox string) error {
	config := &ssh.ServerConfig{NoClientAuth: true, ServerVersion: "SSH-2.0-Kiln"}
	config.AddHostKey(hostKey)
	server, channels, requests, err := ssh.NewServerConn(conn, config)
	if err != nil {
		return err
	}
	go ssh.DiscardRequests(requests)
	t := target{c, sandbox, server.User()}
	if t.user == DefaultUser {
		t.user = ""
	}
	var serving sync.WaitGroup
	defer serving.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	context.AfterFunc(ctx, func() { _ = server.Close() })
	for asked := range channels {
		switch asked.ChannelType() {
		case "session":
			serving.Go(func() { t.serveSession(ctx, asked) })
		case "direct-tcpip":
			serving.Go(func() { t.forward(ctx, asked) })
		default:
			_ = asked.Reject(ssh.UnknownChannelType, "Kiln offers sessions, and forwarding to the sandbox's ports")
		}
	}
	return nil
}

// wake resumes the sandbox if it is paused.
func (t target) wake(ctx context.Context) error { return Wake(ctx, t.client, t.sandbox) }

// Wake resumes a sandbox if it is paused.
func Wake(ctx context.Context, c *api.Client, id string) error {
	sandbox, err := c.GetSandbox(ctx, id)
	if err == nil && sandbox.State != api.StateRunning {
		_, err = c.Resume(ctx, id, api.ResumeRequest{WaitForRoomSeconds: 60})
	}
	return err
}

var ownAddresses = []string{"localhost", "127.0.0.1", "::1", "0.0.0.0", protocol.WorkloadLink.GuestIP}

// forward serves `ssh -L` and `ssh -D`.
func (t target) forward(ctx context.Context, asked ssh.NewChannel) {
	var to struct {
		Host   string
		Port   uint32
		Origin string
		From   uint32
	}
	if ssh.Unmarshal(asked.ExtraData(), &to) != nil || !slices.Contains(ownAddresses, to.Host) {
		_ = asked.Reject(ssh.Prohibited, "Kiln forwards only to the sandbox's own ports; name localhost")
		return
	}
	tunnel, err := t.client.Dial(ctx, t.sandbox, int(to.Port))
	if api.CodeOf(err) == api.CodeSandboxPaused && t.wake(ctx) == nil {
		tunnel, err = t.client.Dial(ctx, t.sandbox, int(to.Port))
	}
	if err != nil {
		_ = asked.Reject(ssh.ConnectionFailed, err.Error())
		return
	}
	defer tunnel.Close()
	channel, requests, err := asked.Accept()
	if err != nil {
		return
	}
	defer channel.Close()
	sent := make(chan struct{})
	go func() {
		defer close(sent)
		_, _ = io.Copy(tunnel, channel)
		_ = tunnel.CloseWrite()
	}()
	go func() {
		ssh.DiscardRequests(requests) // until the client has closed the channel
		<-sent
		_ = tunnel.Close()
	}()
	defer context.AfterFunc(ctx, func() { _ = tunnel.Close() })()
	if _, err := io.Copy(channel, tunnel); err == nil && channel.CloseWrite() == nil {
		<-sent
	}
}
