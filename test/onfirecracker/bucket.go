package main

import (
	"context"
	"encoding/json"
	"errors"
	"os"
	"slices"
	"strings"

	"github.com/kilnvm/kiln/internal/store/storetest"
)

// needsBucket says whether any test or benchmark of lazy starts is to run.
func needsBucket(chosen map[string][]string) bool {
	lazy := func(name string) bool { return strings.Contains(name, "Lazy") }
	if *bench != "" {
		return *bench == "." || lazy(*bench)
	}
	return slices.ContainsFunc(chosen["e2e.test"], lazy)
}

// serveBucket runs SeaweedFS behind a far link, and returns the flags by which a lab reaches
// that. Within the lab, both would take the one processor from the node.
func serveBucket(ctx context.Context, dir string) (flags []string, stop func(), err error) {
	if err := os.Mkdir(dir, 0o700); err != nil {
		return nil, nil, err
	}
	options, stopServer, err := storetest.StartS3(ctx, "weed", dir)
	if err != nil {
		return nil, nil, errors.Join(err, os.RemoveAll(dir))
	}
	link := storetest.NewFarLink(options)
	stop = func() {
		link.Close()
		stopServer()
		_ = os.RemoveAll(dir)
	}
	encoded, _ := json.Marshal(link.Options) // nothing in it can fail
	_, port, _ := strings.Cut(strings.TrimPrefix(link.Options.Endpoint, "http://"), ":")
	return []string{"--loopback", port, "--env", "KILN_TEST_BUCKET=" + string(encoded)}, stop, nil
}
