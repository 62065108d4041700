package e2e

import (
	"errors"
	"fmt"
	"strings"
	"syscall"
	"testing"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/store/storetest"
)

func TestADisabledKeyLocksAllOfATenant(t *testing.T) {
	sdkFolder(t)
	ctx, moto := t.Context(), storetest.Moto(t)
	arn := storetest.CallKMS(t, moto, "CreateKey", "")
	n := newNode(t, fmt.Sprintf("[tenants.acme.key]\nkms = 'awskms://%s'\n", arn))
	for name, value := range storetest.MotoEnv(moto) {
		n.env = append(n.env, name+"="+value)
	}
	n.start(t)
	n.publishBusybox(t)
	acme, other := n.customer(t, "acme", api.Quota{}), n.customer(t, "other", api.Quota{})
	secret := api.SecretRequest{Value: madeUpToken(), Hosts: []string{"a.test"}}
	must(acme.SetSecret(ctx, "TOKEN", secret))(t)
	must(acme.CreateVolume(ctx, api.VolumeRequest{Name: "data"}))(t)
	must(acme.WriteVolumeFile(ctx, "data", "/kept", strings.NewReader("on the volume"), api.NewEntry{}))(t)
	local, uploaded, running := acme.create(t, api.CreateRequest{}), acme.create(t, api.CreateRequest{}), acme.create(t, api.CreateRequest{})
	local.startKeeper("local")
	uploaded.startKeeper("uploaded")
	local.pause(api.PauseRequest{})
	uploaded.pause(stored)
	wantText(t, fmt.Sprint(n.objectsOf("acme")), "/kms-keys")
	storetest.CallKMS(t, moto, "RotateKeyOnDemand", arn)
	wantText(t, n.cli(t, "tenant", "rewrap", "acme"), "data keys: 1")

	locked := func(want bool) {
		t.Helper()
		eventually(t, func() error {
			if strings.Contains(fmt.Sprint(must(n.Node(ctx))(t).Warnings), "until the key is enabled") != want {
				return errors.New("the node has not noticed")
			}
			return nil
		})
	}
	wantLocked := func() {
		t.Helper()
		for _, err := range []error{
			failure(acme.Resume(ctx, local.ID, api.ResumeRequest{})), failure(acme.Resume(ctx, uploaded.ID, api.ResumeRequest{})),
			failure(acme.Fork(ctx, local.ID, api.ForkRequest{})), failure(acme.CreateSandbox(ctx, api.CreateRequest{Template: busybox})),
			failure(acme.ReadVolumeFile(ctx, "data", "/kept")), failure(acme.SetSecret(ctx, "TOKEN", secret)),
		} {
			wantError(t, err, api.CodeKeyUnavailable, "DisabledException")
		}
	}
	storetest.CallKMS(t, moto, "DisableKey", arn)
	locked(true)
	wantLocked()
	other.create(t, api.CreateRequest{}).expect("echo works", "works")
	running.expect("echo goes on", "goes on")
	n.stop(syscall.SIGKILL)
	n.start(t)
	wantLocked()

	storetest.CallKMS(t, moto, "EnableKey", arn)
	locked(false)
	local.resume()
	local.expect(askKeeper, "local")
	uploaded.resume()
	uploaded.expect(askKeeper, "uploaded")
	equal(t, "the volume's file", acme.volumeFile(t, "data", "/kept"), "on the volume")
	equal(t, "the secret's version", must(acme.SetSecret(ctx, "TOKEN", secret))(t).Version, 2)

	// A KMS that never answers holds up no create.
	silent := namespace{}.listen(t, "127.0.0.1:0")
	n.stop(syscall.SIGTERM)
	n.start(t, "AWS_ENDPOINT_URL_KMS=http://"+silent.Addr().String())
	acme.create(t, api.CreateRequest{Secrets: []api.SecretBinding{{Secret: "TOKEN"}}}).expect("echo works", "works")
	n.stop(syscall.SIGTERM)
	n.start(t)
}
