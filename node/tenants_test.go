package node

import (
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/kilnvm/kiln/internal/keyring"
	"github.com/kilnvm/kiln/internal/store/storetest"
	"github.com/kilnvm/kiln/node/internal/state"
	"github.com/kilnvm/kiln/node/internal/tenancy"
)

func TestKeysOfTenantsPresentAndFuture(t *testing.T) {
	db, err := state.Open(filepath.Join(t.TempDir(), "db"))
	if err != nil {
		t.Fatal(err)
	}
	defer db.Close()
	tenants, err := tenancy.Open(db)
	if err != nil {
		t.Fatal(err)
	}
	for _, test := range []struct {
		tenant, extra              string
		refused, warns, readsClear bool
	}{
		{tenant: "default"},
		{tenant: "default", extra: "read_unencrypted = true", readsClear: true},
		{tenant: "acme", warns: true},
		{tenant: "Acme", refused: true},
	} {
		path := filepath.Join(t.TempDir(), "node.toml")
		if err := os.WriteFile(path, []byte("[tenants."+test.tenant+".key]\nage_identity = '"+storetest.AgeIdentity(t)+"'\n"+test.extra), 0o600); err != nil {
			t.Fatal(err)
		}
		config, err := LoadConfig(path)
		if err != nil {
			t.Fatal(err)
		}
		var log strings.Builder
		ring, err := openKeyring(config, tenants, nil, slog.New(slog.NewTextHandler(&log, nil)))
		if (err != nil) != test.refused || (log.Len() > 0) != test.warns {
			t.Fatalf("%+v: got %v and the log %q", test, err, log.String())
		}
		if _, err := ring.Find(t.Context(), test.tenant, keyring.ClearID); !test.refused && (err == nil) != test.readsClear {
			t.Errorf("%+v: reading in the clear gives %v", test, err)
		}
	}
}
