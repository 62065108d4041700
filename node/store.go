package node

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"net/url"
	"path/filepath"
	"strings"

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

func (p *parts) openStore(_ context.Context, config Config, _ *slog.Logger) (err error) {
	folder := url.URL{Scheme: "file", Path: filepath.Join(config.DataDir, "store")}
	p.objects, err = store.Open(cmp.Or(config.Store, folder.String()), store.S3Options(config.S3))
	return err
}
