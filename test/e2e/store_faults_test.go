package e2e

import (
	"errors"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/store/storetest"
	"github.com/kilnvm/kiln/test/testenv"
)

func TestAStoreThatIsUnmountedAndThenReplaced(t *testing.T) {
	testenv.Slow(t)
	ctx, dir := t.Context(), filepath.Join(t.TempDir(), "store")
	n := startNode(t, fmt.Sprintf("store = 'file://%s'\n", dir))
	evicted, late := n.create(t, api.CreateRequest{}), n.create(t, api.CreateRequest{})
	evicted.startKeeper("evicted")
	late.startKeeper("late")
	evicted.pause(stored)
	n.dropLocalCopies(t)
	awaitStored := func() {
		eventually(t, func() error {
			if durability := late.get().Durability; durability != api.DurabilityStored {
				return fmt.Errorf("the durability is %s", durability)
			}
			return nil
		})
	}

	check(t, errors.Join(os.Rename(dir, dir+".disk"), os.Mkdir(dir, 0o700)))
	wantError(t, failure(n.Pause(ctx, late.ID, stored)), api.CodeStoreUnavailable, "mount its disk")
	n.stop(syscall.SIGTERM)
	n.start(t)
	wantError(t, failure(n.Resume(ctx, evicted.ID, api.ResumeRequest{})), api.CodeStoreUnavailable, "mount its disk")
	equal(t, "the durability", late.get().Durability, api.DurabilityLocal)
	// Only an empty folder can be removed.
	check(t, errors.Join(os.Remove(dir), os.Rename(dir+".disk", dir)))
	awaitStored()
	evicted.resume()
	evicted.expect(askKeeper, "evicted")

	n.stop(syscall.SIGTERM)
	check(t, errors.Join(os.RemoveAll(dir), os.Mkdir(dir, 0o700), os.WriteFile(dir+"/adopt-"+late.Node, nil, 0o600)))
	n.start(t)
	awaitStored()
	n.dropLocalCopies(t)
	late.resume()
	late.expect(askKeeper, "late")
}

func TestALoneNodeOnAnAwkwardServer(t *testing.T) {
	testenv.Guests(t)
	notInLab(t, "SeaweedFS; `make test-slow` runs this")
	_, options := storetest.S3(t)
	url, versions := storetest.Versioned(t, options, "versioned")
	proxy, bare := storetest.NewProxy(t, options), storetest.BareETags()
	keepsVersions := storetest.Refuse(http.StatusForbidden, "AccessDenied", func(r *http.Request) bool { return r.URL.Query().Has("versionId") })
	proxy.Imitate(func(w http.ResponseWriter, r *http.Request) bool { return bare(w, r) || keepsVersions(w, r) })
	n := startPublishing(t, s3Config(url, proxy.Options)+secretConfig(t))
	b := n.customer(t, "acme", api.Quota{}).create(t, api.CreateRequest{})
	b.pause(stored)

	n.cli(t, "tenant", "rm", "--detach", "acme")
	eventually(t, func() error {
		if delay := must(n.GetTenant(t.Context(), "acme"))(t).Delay; !strings.Contains(delay, "old versions") {
			return fmt.Errorf("the delay is %q", delay)
		}
		return nil
	})
	proxy.Imitate(bare)
	n.awaitNoTenant(t, "acme")
	equal(t, "the versions that are left", fmt.Sprint(versions("tenants/acme/")), "[]")
}
