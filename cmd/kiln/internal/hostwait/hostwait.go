// Package hostwait follows an appliance through changes during which it cannot be reached.
package hostwait

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/retry"
)

const (
	// rebootTimeout allows for a server's slow firmware twice over, with a failed trial between.
	rebootTimeout = 45 * time.Minute
	// applyTimeout allows for applying a config and for taking it back.
	applyTimeout = 10 * time.Minute
	// askTimeout ends a call to a host that has gone without a word.
	askTimeout = 15 * time.Second
	interval   = time.Second
)

// Rebooted waits until a host that was as before is ready after a new boot. It fails
// if that is not the boot that was prepared.
func Rebooted(ctx context.Context, c *api.Client, before *api.Host, say func(string)) (after *api.Host, err error) {
	var said string
	err = poll(ctx, rebootTimeout, func(ctx context.Context) (bool, error) {
		if after, err = c.Host(ctx); err != nil {
			_, untrusted := errors.AsType[*tls.CertificateVerificationError](err)
			return untrusted || api.CodeOf(err) == api.CodeUnauthorized || api.CodeOf(err) == api.CodeHostLocked, err
		}
		if after.BootID == before.BootID {
			return false, errors.New("it has not rebooted")
		}
		if after.NotReady == "" {
			return true, nil
		}
		if after.NotReady != said {
			said = after.NotReady
			say("The host is back: " + said)
		}
		return false, errors.New(said)
	})
	if err != nil {
		return nil, err
	}
	if next := before.Other; next.State == api.SlotNext && after.Running.Name != next.Name {
		return nil, fmt.Errorf("the release %s failed its trial, and the host has returned to %s; see `kiln host logs --previous`", next.Version, after.Running.Version)
	}
	return after, nil
}

// Confirm confirms a config through next, as soon as that reaches the host. If the host
// takes the config back, Confirm learns why through former.
func Confirm(ctx context.Context, former, next *api.Client, sha256 string, withinSeconds int64) error {
	return poll(ctx, applyTimeout+time.Duration(withinSeconds)*time.Second, func(limited context.Context) (bool, error) {
		err := next.ConfirmHostConfig(limited, api.ConfirmConfigRequest{SHA256: sha256})
		switch api.CodeOf(err) {
		case api.CodeHostRefused:
			return true, err
		case api.CodeHostBusy:
			return false, err
		}
		if err == nil {
			return true, nil
		}
		asking, cancel := context.WithTimeout(ctx, askTimeout)
		defer cancel()
		if h, _ := former.Host(asking); h != nil && h.Config.Reverted != "" {
			return true, fmt.Errorf("the config was taken back: %s", h.Config.Reverted)
		}
		return false, err
	})
}

// poll returns ask's error once ask is done, or its last one when the time is up.
func poll(ctx context.Context, limit time.Duration, ask func(context.Context) (done bool, err error)) error {
	for deadline := time.Now().Add(limit); ; {
		asking, cancel := context.WithTimeout(ctx, askTimeout)
		done, err := ask(asking)
		cancel()
		if done {
			return err
		}
		if time.Now().After(deadline) {
			return fmt.Errorf("gave up on the host after %v; look at its console: %w", limit, err)
		}
		if err := retry.Sleep(ctx, interval); err != nil {
			return err
		}
	}
}
