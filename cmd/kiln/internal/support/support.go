// Package support gathers what someone else needs to understand a node's trouble, without
// its secrets and without what its tenants have written.
package support

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"iter"
	"os"
	"os/exec"
	"strconv"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/node"
)

const (
	mostLines = 5000
	patience  = 30 * time.Second // for each part, since the node may be what hangs
)

// Sources are what a bundle is made from.
type Sources struct {
	Findings any
	// ConfigFile is empty if there is none.
	ConfigFile string
	Connect    func() (*api.Client, error)
}

type part struct {
	name string
	get  func(context.Context) ([]byte, error)
}

// Write writes a gzipped tar archive. A part that cannot be had does not fail it, but is
// named in missing.txt.
func Write(ctx context.Context, w io.Writer, s Sources) error {
	var r redactor
	for _, name := range secretVariables {
		r.learn(os.Getenv(name))
	}
	compressed := gzip.NewWriter(w)
	archive := tar.NewWriter(compressed)
	add := func(name string, content []byte) error {
		text := r.text(string(content))
		err := archive.WriteHeader(&tar.Header{Name: "kiln-bundle/" + name, Mode: 0o600, Size: int64(len(text)), ModTime: time.Now()})
		if err == nil {
			_, err = io.WriteString(archive, text)
		}
		return err
	}
	var missing []byte
	for _, p := range append(s.localParts(&r), s.nodeParts()...) {
		limited, cancel := context.WithTimeout(ctx, patience)
		content, err := p.get(limited)
		cancel()
		if ctx.Err() != nil {
			return ctx.Err()
		} else if err != nil {
			missing = fmt.Appendf(missing, "%s: %v\n", p.name, err)
		} else if err := add(p.name, content); err != nil {
			return err
		}
	}
	return errors.Join(add("missing.txt", missing), archive.Close(), compressed.Close())
}

// localParts begins with the configuration, from which r learns.
func (s Sources) localParts(r *redactor) []part {
	return []part{
		{"node.toml", func(context.Context) ([]byte, error) {
			if s.ConfigFile == "" {
				return nil, errors.New("there is none")
			}
			config, err := node.LoadConfig(s.ConfigFile)
			if err != nil {
				return nil, err
			}
			secrets, _ := os.ReadFile(config.Cluster.SecretFile)
			r.learn(string(secrets))
			content, err := os.ReadFile(s.ConfigFile)
			if err != nil {
				return nil, err
			}
			return r.config(content)
		}},
		{"version.txt", func(context.Context) ([]byte, error) { return []byte(node.Version() + "\n"), nil }},
		{"doctor.json", func(context.Context) ([]byte, error) { return indented(s.Findings, nil) }},
		{"journal.txt", func(ctx context.Context) ([]byte, error) {
			return exec.CommandContext(ctx, "journalctl", "--unit=kiln", "--output=short-iso-precise", "--lines="+strconv.Itoa(mostLines)).Output()
		}},
	}
}

func (s Sources) nodeParts() []part {
	c, err := s.Connect()
	if err != nil {
		return []part{{"the node's own answers", func(context.Context) ([]byte, error) { return nil, err }}}
	}
	return []part{
		{"node.json", func(ctx context.Context) ([]byte, error) { return indented(c.Node(ctx)) }},
		{"cluster.json", func(ctx context.Context) ([]byte, error) { return indented(c.Cluster(ctx)) }},
		{"pools.json", func(ctx context.Context) ([]byte, error) { return indented(c.ListPools(ctx)) }},
		{"metrics.txt", c.Metrics},
		{"audit.jsonl", func(ctx context.Context) ([]byte, error) {
			return lastOf(c.Audit(ctx, api.AuditOptions{Since: time.Now().Add(-24 * time.Hour)}), func(e *api.AuditEntry) { e.File = "" })
		}},
		{"appliance.json", func(ctx context.Context) ([]byte, error) { return indented(c.Host(ctx)) }},
		{"appliance-journal.jsonl", func(ctx context.Context) ([]byte, error) {
			return lastOf(c.HostLogs(ctx, api.HostLogOptions{Lines: mostLines}), func(*api.HostLogEntry) {})
		}},
	}
}

func indented(value any, err error) ([]byte, error) {
	if err != nil {
		return nil, err
	}
	return json.MarshalIndent(value, "", "  ")
}

// lastOf returns the end of a stream as lines of JSON.
func lastOf[T any](stream iter.Seq2[T, error], edit func(*T)) ([]byte, error) {
	var lines [][]byte
	for value, err := range stream {
		if err != nil {
			return nil, err
		}
		edit(&value)
		line, err := json.Marshal(value)
		if err != nil {
			return nil, err
		}
		lines = append(lines[max(len(lines)+1-mostLines, 0):], append(line, '\n'))
	}
	return bytes.Join(lines, nil), nil
}
