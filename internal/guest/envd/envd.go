// Package envd serves what the E2B SDKs expect of a sandbox: the process and
// file services, and the HTTP routes beside them. It also serves Kiln's routes
// for archives and entries, which share their rules. The caller checks the access token.
//
// File calls act as root. The calling user decides only where relative paths
// start and who owns what is created.
package envd

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"strconv"
	"strings"
	"time"

	"connectrpc.com/connect"
	"golang.org/x/sys/unix"

	"github.com/kilnvm/kiln/internal/guest/account"
	"github.com/kilnvm/kiln/internal/guest/alarm"
	"github.com/kilnvm/kiln/internal/guest/command"
	"github.com/kilnvm/kiln/internal/guest/protocol"
	"github.com/kilnvm/kiln/internal/guest/protocol/filesystem/filesystemconnect"
	"github.com/kilnvm/kiln/internal/guest/protocol/process/processconnect"
)

// Register adds envd's routes to mux.
func Register(mux *http.ServeMux, accounts *account.DB, commands *command.Table, spool *Spool, options connect.HandlerOption) {
	c := callers{accounts}
	prefix, processes := processconnect.NewProcessHandler(processService{c, commands}, options)
	mux.Handle(prefix, processes)
	mux.Handle(processconnect.ProcessStreamInputProcedure, withOpenBody(processes))
	mux.Handle(filesystemconnect.NewFilesystemHandler(&fileService{callers: c}, options))

	mux.Handle("GET "+protocol.FilesRoute, route(c.download))
	mux.Handle("POST "+protocol.FilesRoute, route(uploader{c, spool}.upload))
	mux.Handle("GET "+protocol.ArchiveRoute, route(c.pack))
	mux.Handle("PUT "+protocol.ArchiveRoute, route(uploader{c, spool}.unpack))
	registerEntries(mux)
	mux.Handle("GET "+protocol.LoadRoute, route(new(meter).serve))
	mux.HandleFunc("GET /envs", func(w http.ResponseWriter, _ *http.Request) {
		env := accounts.Defaults().Env
		if env == nil {
			env = map[string]string{}
		}
		writeJSON(w, http.StatusOK, env)
	})
	mux.HandleFunc("GET "+protocol.HealthRoute, func(w http.ResponseWriter, _ *http.Request) {
		w.WriteHeader(http.StatusNoContent)
	})
}

// callers works out who is calling.
type callers struct{ accounts *account.DB }

// A caller is a user, with the folder at which relative paths start.
type caller struct {
	account.User
	workdir string
}

func (c callers) named(name string) (caller, error) {
	user, err := c.accounts.Lookup(name)
	return caller{user, c.accounts.Workdir(user)}, err
}

// ofRPC returns the user that an RPC's Basic authorization names.
func (c callers) ofRPC(header http.Header) (caller, error) {
	who, err := c.named(userName(header))
	return who, rpcError(err)
}

func userName(header http.Header) string {
	name, _, _ := (&http.Request{Header: header}).BasicAuth()
	return name
}

func (c caller) resolve(path string) string { return c.Resolve(c.workdir, path) }

// keepalives ticks while a stream is idle, as often as its client asked.
type keepalives struct {
	*alarm.Alarm
	C        chan struct{}
	interval time.Duration
}

func newKeepalives(header http.Header) keepalives {
	interval := 90 * time.Second
	if seconds, err := strconv.ParseInt(header.Get("Keepalive-Ping-Interval"), 10, 32); err == nil && seconds > 0 {
		interval = time.Duration(seconds) * time.Second
	}
	ticks := make(chan struct{}, 1)
	return keepalives{alarm.Set(interval, func() {
		select {
		case ticks <- struct{}{}:
		default:
		}
	}), ticks, interval}
}

// postpone follows all that is sent, a keepalive too.
func (k keepalives) postpone() { k.Reset(k.interval) }

// badRequest is an error that is the caller's to mend.
type badRequest string

func (e badRequest) Error() string { return string(e) }

func refuse(format string, args ...any) error { return badRequest(fmt.Sprintf(format, args...)) }

// classify returns an error's RPC code and HTTP status, from which the SDKs
// choose their exception.
func classify(err error) (connect.Code, int) {
	var (
		bad   badRequest
		start *command.StartError
		errno unix.Errno
	)
	switch {
	case errors.Is(err, account.ErrUnknown):
		return connect.CodeUnauthenticated, http.StatusUnauthorized
	case errors.As(err, &start) && start.Reason == command.Exhausted:
		return connect.CodeResourceExhausted, http.StatusTooManyRequests
	case start != nil, errors.As(err, &bad), errors.Is(err, command.ErrNoTerminal):
		return connect.CodeInvalidArgument, http.StatusBadRequest
	case errors.Is(err, command.ErrEnded):
		return connect.CodeNotFound, http.StatusNotFound
	case errors.Is(err, command.ErrInputClosed):
		return connect.CodeFailedPrecondition, http.StatusBadRequest
	case !errors.As(err, &errno):
		return connect.CodeInternal, http.StatusInternalServerError
	}
	switch errno {
	case unix.ENOENT:
		return connect.CodeNotFound, http.StatusNotFound
	case unix.ENOSPC, unix.EDQUOT:
		return connect.CodeResourceExhausted, http.StatusInsufficientStorage
	case unix.ENOTDIR, unix.EISDIR, unix.EEXIST, unix.ENOTEMPTY, unix.EINVAL, unix.ELOOP, unix.ENAMETOOLONG, unix.EXDEV, unix.ETXTBSY, unix.EBUSY:
		return connect.CodeInvalidArgument, http.StatusBadRequest
	case unix.EACCES, unix.EPERM, unix.EROFS:
		return connect.CodePermissionDenied, http.StatusForbidden
	}
	return connect.CodeInternal, http.StatusInternalServerError
}

func rpcError(err error) error {
	if err == nil || isContextError(err) {
		return err // connect knows a context's errors
	}
	code, _ := classify(err)
	return connect.NewError(code, errors.New(text(err.Error())))
}

// reply answers a call with message, unless it has failed.
func reply[T any](message *T, err error) (*connect.Response[T], error) {
	if err != nil {
		return nil, rpcError(err)
	}
	return connect.NewResponse(message), nil
}

// text makes a file's name fit for protobuf, whose strings must be UTF-8.
func text(s string) string { return strings.ToValidUTF8(s, "\ufffd") }

// A route returns an error only if it has written nothing.
type route func(http.ResponseWriter, *http.Request) error

func (serve route) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if err := serve(w, r); err != nil {
		_, status := classify(err)
		WriteError(w, status, err)
	}
}

// WriteError answers a plain HTTP route with envd's form of error.
func WriteError(w http.ResponseWriter, status int, err error) {
	writeJSON(w, status, map[string]any{"code": status, "message": err.Error()})
}

func writeJSON(w http.ResponseWriter, status int, value any) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(value) // the client has gone
}
