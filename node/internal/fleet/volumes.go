package fleet

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"net/http/httptrace"
	"net/url"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/cluster"
	"github.com/kilnvm/kiln/internal/guest/protocol/duplex"
	"github.com/kilnvm/kiln/node/internal/fleet/rpc"
	"github.com/kilnvm/kiln/node/internal/owner"
	"github.com/kilnvm/kiln/node/internal/state"
)

// Volumes is what the fleet needs of a sandbox.Volumes.
type Volumes interface {
	VacateHere(ctx context.Context, tenant, id string) (void bool, err error)
	Dial(ctx context.Context, tenant string, m state.Mount) (net.Conn, error)
}

var vacateCall = call[sandboxRef, bool]{"vacate", func(f *Fleet, ctx context.Context, ref sandboxRef) (bool, error) {
	return f.Volumes.VacateHere(ctx, ref.Tenant, ref.ID)
}}

// VacateOn has a node's sandbox let go of its volumes, if it is deleted or an idle server.
func (f *Fleet) VacateOn(ctx context.Context, node, tenant, id string) (void bool, err error) {
	return vacateCall.on(ctx, f, node, sandboxRef{tenant, id})
}

// StandIn names a node that takes sandboxes, if this one does not.
func (f *Fleet) StandIn() string {
	ready := f.members(isReady)
	if f.State() == cluster.Ready || len(ready) == 0 {
		return ""
	}
	if node := ready[rand.IntN(len(ready))]; node != f.self {
		return node
	}
	return ""
}

// ToVolume has this node serve a request, or else the one that here's owner.MovedError names.
func (fw *Forwarder) ToVolume(w http.ResponseWriter, r *http.Request, here func() error) error {
	err := here()
	if moved, ok := errors.AsType[*owner.MovedError](err); ok && moved.Node != "" && len(via(r.Context())) < maxHops {
		return fw.forward(w, r, moved.Node, func(string) {})
	}
	return err
}

const sharePath, shareProtocol = rpc.Prefix + "share", "kiln-share"

type shareRequest struct {
	Tenant string      `json:"tenant"`
	Mount  state.Mount `json:"mount"`
}

// DialShare connects to the server of a shared volume, on whichever node.
func (f *Fleet) DialShare(ctx context.Context, tenant string, m state.Mount) (net.Conn, error) {
	conn, err := f.Volumes.Dial(ctx, tenant, m)
	// Each node that is asked knows better, as when another has just begun to serve it.
	for range maxHops {
		moved, ok := errors.AsType[*owner.MovedError](err)
		if !ok || moved.Node == "" {
			break
		}
		if moved.Node == f.self {
			conn, err = f.Volumes.Dial(ctx, tenant, m)
		} else {
			conn, err = f.dialShareOn(ctx, moved.Node, shareRequest{tenant, m})
		}
	}
	return conn, err
}

// dialShareOn returns a connection that ends when gossip gives the node up.
func (f *Fleet) dialShareOn(ctx context.Context, node string, asked shareRequest) (_ net.Conn, err error) {
	life, release, err := f.whileUp(context.Background(), node)
	if err != nil {
		return nil, err
	}
	stop := context.AfterFunc(ctx, release)
	defer func() {
		if !stop() || err != nil {
			release()
		}
	}()
	var link net.Conn
	content, _ := json.Marshal(asked) // nothing in it can fail
	target := url.URL{Scheme: "https", Host: node, Path: sharePath, RawQuery: url.Values{"for": {string(content)}}.Encode()}
	traced := httptrace.WithClientTrace(life, &httptrace.ClientTrace{GotConn: func(info httptrace.GotConnInfo) { link = info.Conn }})
	request, err := http.NewRequestWithContext(traced, http.MethodGet, target.String(), nil)
	if err != nil {
		return nil, err
	}
	request.Header = http.Header{"Connection": {"Upgrade"}, "Upgrade": {shareProtocol}}
	response, err := f.Peers.RoundTrip(request)
	if err != nil {
		return nil, err
	}
	if response.StatusCode != http.StatusSwitchingProtocols {
		defer response.Body.Close()
		refusal := api.Errorf(api.CodeNodeUnreachable, "node %s answered %d for a shared volume", node, response.StatusCode)
		if _ = json.NewDecoder(io.LimitReader(response.Body, 64<<10)).Decode(refusal); refusal.Code == api.CodeSandboxElsewhere {
			return nil, &owner.MovedError{Node: response.Header.Get(servedByHeader), Detail: refusal.Detail}
		}
		return nil, refusal
	}
	context.AfterFunc(life, func() { duplex.Reset(link) })
	return duplex.OnClose(upgraded{link, response.Body}, release), nil
}

func (f *Fleet) serveShare(w http.ResponseWriter, r *http.Request) {
	var asked shareRequest
	var server net.Conn
	err := json.Unmarshal([]byte(r.URL.Query().Get("for")), &asked)
	if err == nil {
		f.AwaitTenant(r.Context(), asked.Tenant)
		server, err = f.Volumes.Dial(r.Context(), asked.Tenant, asked.Mount)
	}
	if err != nil {
		if moved, ok := errors.AsType[*owner.MovedError](err); ok {
			w.Header().Set(servedByHeader, moved.Node)
		}
		w.WriteHeader(coded(err).Status)
		_ = json.NewEncoder(w).Encode(coded(err))
		return
	}
	defer server.Close()
	if client, err := duplex.Accept(w, shareProtocol); err == nil {
		duplex.Join(f.stopping, client, server)
	}
}
