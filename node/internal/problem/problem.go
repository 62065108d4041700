// Package problem turns the errors of the node's parts into the API's.
package problem

import (
	"context"
	"errors"
	"log/slog"
	"runtime/debug"
	"syscall"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/imagebuild/template"
	"github.com/kilnvm/kiln/internal/chunkstore"
	"github.com/kilnvm/kiln/internal/keyring"
	"github.com/kilnvm/kiln/internal/microvm"
	"github.com/kilnvm/kiln/internal/snapshot"
	"github.com/kilnvm/kiln/internal/store"
	"github.com/kilnvm/kiln/internal/vmm"
	"github.com/kilnvm/kiln/rootfs"
)

// kinds is in order: the first that matches wins.
var kinds = []struct {
	err    error
	code   api.Code
	remedy string
}{
	{template.ErrNotReady, api.CodeBuildFailed, ""},
	{syscall.ENOSPC, api.CodeDiskPressure, "; free some space in the node's data folder"},
	{keyring.ErrKey, api.CodeKeyUnavailable, ""},
	{store.ErrUnavailable, api.CodeStoreUnavailable, "; try again when the store is back"},
	{snapshot.ErrDamaged, api.CodeSnapshotDamaged, damageRemedy},
	{chunkstore.ErrDamaged, api.CodeSnapshotDamaged, damageRemedy},
	{rootfs.ErrNotFound, api.CodeImageNotFound, ""},
	{rootfs.ErrUnauthorized, api.CodeImageDenied, ""},
	{rootfs.ErrInvalid, api.CodeImageInvalid, ""},
	{rootfs.ErrTooLarge, api.CodeTooLarge, ""},
	{context.Canceled, api.CodeInterrupted, "; the request was cancelled, the sandbox deleted, or the node is stopping"},
}

const damageRemedy = "; boot from its disk if that is whole, roll back to a checkpoint, or delete it"

// From classifies err. What is of no known kind gets the code otherwise. The text
// may quote a guest or an image, so it is made safe for a terminal.
func From(err error, otherwise api.Code) *api.Error {
	text := vmm.Printable(err.Error())
	for _, kind := range kinds {
		if errors.Is(err, kind.err) {
			return api.Errorf(kind.code, "%s%s", text, kind.remedy)
		}
	}
	if known, ok := errors.AsType[*api.Error](err); ok && known.Code != "" {
		p := api.Errorf(known.Code, "%s", text)
		p.RetryAfterSeconds = known.RetryAfterSeconds
		return p
	}
	if _, ok := errors.AsType[microvm.MismatchError](err); ok {
		return api.Errorf(api.CodePlatformMismatch, "%s; use a node that matches, or give up the memory and boot from the disk (--boot, or \"boot\": true)", text)
	}
	return api.Errorf(otherwise, "%s", text)
}

// Contain returns a panic of do as its error, as the HTTP server spares the node a handler's.
// It is for a request's work that has a goroutine of its own.
func Contain(log *slog.Logger, do func() error) (err error) {
	defer func() {
		if cause := recover(); cause != nil {
			log.Error("a request panicked", "cause", cause, "stack", string(debug.Stack()))
			err = api.Errorf(api.CodeInternal, "the node has met a fault of its own; its log has the details")
		}
	}()
	return do()
}
