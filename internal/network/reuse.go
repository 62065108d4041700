package network

import (
	"errors"
	"os"
	"regexp"
)

// Making and removing a namespace takes locks that the whole host shares, so one guest's is used
// again for the next. What a guest can leave there is of two kinds. Sockets and fragments hold its
// data, and Reopen refuses a namespace that has any. All that the kernel would learn from it is
// ruled out beforehand, by settings and by the form of the taps.

// settings are under /proc/sys/net.
var settings = map[string]string{
	"ipv6/conf/default/disable_ipv6":     "1", // and router solicitations would only wake the guest
	"ipv4/tcp_max_tw_buckets":            "0", // a tap has no stray segments to wait out
	"ipv4/tcp_no_metrics_save":           "1",
	"ipv4/ip_no_pmtu_disc":               "2", // a guest's word on the size of packets is dropped
	"ipv4/conf/all/accept_redirects":     "0",
	"ipv4/conf/default/accept_redirects": "0",
}

// applySettings is called on a thread in a new namespace. It fails in a container with a read-only
// /proc/sys.
func applySettings() (err error) {
	for name, value := range settings {
		// A kernel may lack IPv6.
		if failure := os.WriteFile("/proc/sys/net/"+name, []byte(value), 0); !errors.Is(failure, os.ErrNotExist) {
			err = errors.Join(err, failure)
		}
	}
	return err
}

// Vacate is Close for a namespace whose VMM has ended. It returns a new hold on it, or nil if it is
// not to be used again. Whoever still has ns can make no socket in it from now on.
func (ns *Namespace) Vacate() (vacant *Namespace) {
	defer ns.Close()
	if !ns.reusable {
		return nil
	}
	ns.mu.Lock()
	defer ns.mu.Unlock()
	vacant = &Namespace{file: ns.file, reusable: true}
	vacant.diverted.Store(ns.diverted.Load())
	vacant.queued.Store(ns.queued.Load())
	ns.file, ns.reusable = nil, false
	return vacant
}

// bare matches the counts of a namespace with no socket of any kind, not even one that has been
// closed and lingers, and with no part of a packet.
var bare = regexp.MustCompile(`(?s)^sockets: used 0\n.* tw 0 .*\nFRAG: inuse 0 `)

// Reopen makes a vacant namespace as good as one from New. It fails while anything of the last
// guest's is left, which may go by itself.
func (ns *Namespace) Reopen() error {
	return ns.Do(func() error {
		counts, err := os.ReadFile("/proc/thread-self/net/sockstat")
		if err != nil {
			return err
		} else if !bare.Match(counts) {
			return errors.New("the namespace still has sockets or fragments")
		}
		diversion, err := ns.divert()
		ns.ahead.Store(diversion)
		return err
	})
}
