// Command scheduler keeps a number of sandboxes running on a node or a fleet. It stores
// nothing, so it may be killed at any moment. docs/schedulers.md explains it.
package main

import (
	"context"
	"errors"
	"flag"
	"log"
	"os"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/kilnvm/kiln/api"
)

type scheduler struct {
	name, template string
	count          int

	nodes   []*api.Client
	current atomic.Int64 // counts through nodes
}

func main() {
	var s scheduler
	flag.StringVar(&s.name, "name", "demo", "the label that marks this scheduler's sandboxes")
	flag.StringVar(&s.template, "template", api.DefaultTemplate, "what they start from")
	flag.IntVar(&s.count, "count", 3, "how many there should be")
	once := flag.Bool("once", false, "exit once there are that many")
	flag.Parse()
	for url := range strings.SplitSeq(os.Getenv("KILN_URL"), ",") {
		node, err := api.NewClient(url, os.Getenv("KILN_API_KEY"))
		if err != nil {
			log.Fatalf("set KILN_URL to the URLs of some nodes, between commas, and KILN_API_KEY: %v", err)
		}
		s.nodes = append(s.nodes, node)
	}

	for ctx := context.Background(); ; {
		cursor, changed, err := s.reconcile(ctx)
		switch {
		case err != nil && api.RetryOf(err) == api.RetryNever:
			log.Fatal(err)
		case err != nil:
			log.Printf("will try again: %v", err)
			time.Sleep(time.Second)
		case changed:
			time.Sleep(time.Second)
		case *once:
			return
		default:
			s.awaitEvent(ctx, cursor)
		}
	}
}

// reconcile lists what there is, and deletes or creates the difference.
func (s *scheduler) reconcile(ctx context.Context) (cursor string, changed bool, err error) {
	sandboxes, cursor, err := s.list(ctx)
	if err != nil {
		return "", false, err
	}
	var work errgroup.Group
	work.SetLimit(8)
	taken := map[int]bool{}
	for _, sandbox := range sandboxes {
		slot, err := strconv.Atoi(sandbox.Labels["slot"])
		if err != nil || slot < 0 || slot >= s.count || taken[slot] || sandbox.State == api.StateFailed || sandbox.State == api.StateUnavailable {
			changed = true
			work.Go(func() error { return s.delete(ctx, sandbox.ID) })
		}
		// A slot's key leads to its old sandbox until that has gone, so the next round fills it.
		taken[slot] = true
	}
	for slot := range s.count {
		if !taken[slot] {
			changed = true
			work.Go(func() error { return s.create(ctx, strconv.Itoa(slot)) })
		}
	}
	return cursor, changed, work.Wait()
}

func (s *scheduler) list(ctx context.Context) (all []api.Sandbox, cursor string, err error) {
	options := api.ListOptions{Labels: map[string]string{"scheduler": s.name}}
	for {
		var page *api.SandboxList
		if err := s.call(func(c *api.Client) (err error) { page, err = c.ListSandboxes(ctx, options); return err }); err != nil {
			return nil, "", err
		}
		if options.Page == "" {
			cursor = page.Cursor
		}
		all = append(all, page.Sandboxes...)
		if options.Page = page.NextPage; options.Page == "" {
			return all, cursor, nil
		}
	}
}

// create is safe even if the slot has a sandbox that the listing lacked, because it was
// still starting or its node did not answer: the key gives that one.
func (s *scheduler) create(ctx context.Context, slot string) error {
	return s.call(func(c *api.Client) error {
		sandbox, err := c.CreateSandbox(ctx, api.CreateRequest{
			Template:       s.template,
			Labels:         map[string]string{"scheduler": s.name, "slot": slot},
			IdempotencyKey: s.name + "/" + slot,
		})
		if err == nil {
			log.Printf("slot %s is %s on node %s", slot, sandbox.ID, sandbox.Node)
		}
		return err
	})
}

func (s *scheduler) delete(ctx context.Context, id string) error {
	log.Printf("deleting %s", id)
	err := s.call(func(c *api.Client) error { return c.DeleteSandbox(ctx, id) })
	if api.CodeOf(err) == api.CodeSandboxNotFound {
		return nil
	}
	return err
}

// call tries one node after another, for as long as the error advises that.
func (s *scheduler) call(request func(*api.Client) error) (err error) {
	for range s.nodes {
		at := s.current.Load()
		if err = request(s.nodes[at%int64(len(s.nodes))]); err == nil || api.RetryOf(err) != api.RetryElsewhere {
			break
		}
		s.current.CompareAndSwap(at, at+1)
	}
	return err
}

// awaitEvent returns when something has happened since a listing, or after a while.
func (s *scheduler) awaitEvent(ctx context.Context, cursor string) {
	ctx, cancel := context.WithTimeout(ctx, 30*time.Second)
	defer cancel()
	for _, err := range s.nodes[s.current.Load()%int64(len(s.nodes))].Events(ctx, cursor, true) {
		if err != nil && !errors.Is(err, context.DeadlineExceeded) {
			log.Printf("no events: %v", err)
		}
		break
	}
	time.Sleep(time.Second) // events come in bursts, and one listing covers them all
}
