package node

import (
	"context"
	"errors"
	"path/filepath"
	"strings"
	"time"

	"github.com/kilnvm/kiln/internal/store"
)

// S3Config says how to reach an S3 store. Empty fields come from the AWS_* variables.
type S3Config struct {
	Endpoint string `toml:"endpoint"` // Empty means AWS_ENDPOINT_URL_S3, AWS_ENDPOINT_URL, then Amazon S3. A bare host means HTTPS.
	Region   string `toml:"region"`   // Empty means AWS_REGION, AWS_DEFAULT_REGION, the region in the endpoint's name, then us-east-1.
	// Empty means AWS_ACCESS_KEY_ID, with AWS_SESSION_TOKEN, then AWS_SHARED_CREDENTIALS_FILE
	// and AWS_PROFILE.
	AccessKey           string `toml:"access_key"`
	SecretKey           string `toml:"secret_key"`           // Empty means AWS_SECRET_ACCESS_KEY, then the same file.
	CAFile              string `toml:"ca_file"`              // PEM roots, beside the system's. Empty means AWS_CA_BUNDLE.
	InstanceCredentials bool   `toml:"instance_credentials"` // Ask the cloud's metadata service, last of all. No test covers that.
}

// hasPrivateStore reports that the store is in the node's data folder.
func (c Config) hasPrivateStore() bool {
	folder, isFolder := strings.CutPrefix(strings.TrimSpace(c.Store), "file://")
	folder, _ = filepath.Abs(folder)
	data, _ := filepath.Abs(c.DataDir)
	return c.Store == "" || isFolder && strings.HasPrefix(folder+"/", data+"/")
}

func (c Config) checkFleetStore() error {
	if c.Cluster.Gossip != "" && c.hasPrivateStore() {
		return errors.New("a fleet needs a store that all its nodes share, and this node's is in its own data folder; give it --store s3://BUCKET/PREFIX")
	}
	return nil
}

// storePatience is how long a start waits for the store.
const storePatience = 5 * time.Second

// openStore gives the node a store that is unavailable while it is absent or unfit. The
// node starts without one that is down or absent.
func (p *parts) openStore(ctx context.Context) error {
	history, err := readStoreHistory(ctx, p.db, p.config, p.log)
	if err != nil {
		return err
	}
	guard, err := store.OpenGuard(ctx, history.url, store.S3Options(p.config.S3), history)
	if err != nil {
		return err
	}
	p.objects = guard
	if history.fromPrivate {
		if err := history.fetchEvicted(ctx, p.tenants); err != nil {
			p.log.Warn("cannot fetch all snapshots from the store in the data folder", "error", err)
		}
	}
	check := func() error {
		brief, cancel := context.WithTimeout(ctx, storePatience)
		defer cancel()
		return guard.Check(brief)
	}
	err = check()
	if errors.Is(err, errMayMove) {
		if err = history.move(ctx); err == nil {
			err = check()
		}
	}
	// An appliance must come up, since only its node can take a better config.
	if refused := errors.Is(err, store.ErrUnfit) || errors.Is(err, errLeftBehind) && history.fromPrivate; refused && !p.config.Appliance {
		return err
	}
	if err != nil {
		p.log.Warn("starting without the store", "error", err)
	}
	return ctx.Err()
}

// storeWarnings says why a store that answers is not used.
func (p *parts) storeWarnings() []string {
	if guard, ok := p.objects.(*store.Guard); ok {
		if err := guard.Refusal(); err != nil {
			return []string{err.Error()}
		}
	}
	return nil
}
