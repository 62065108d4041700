package e2e

import (
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/guest/protocol"
	"github.com/kilnvm/kiln/internal/network"
	"github.com/kilnvm/kiln/test/probe"
)

// Each trial has a guest leave a mark on its slot, deletes it, and looks for the mark from the next
// sandbox in that slot. With the guards off, it looks before the delete, in a namespace that has
// the kernel's usual settings.
var reuseFamily = family{"reuse", reuseTrials, []string{
	"a connection", "a flow", "half a packet", "a smaller packet size", "the speed of its link", "a file",
}}

// A tenancy is one guest's stay in a slot.
type tenancy struct {
	box
	pid int
}

func (s tenancy) proc(name string) string { return fmt.Sprintf("/proc/%d/%s", s.pid, name) }

func (s tenancy) read(name string) string { return string(must(os.ReadFile(s.proc(name)))(s.t)) }

func (s tenancy) inNamespace(f func() error) {
	ns := must(network.Of(s.pid))(s.t)
	defer ns.Close()
	check(s.t, ns.Do(f))
}

func (s tenancy) send(action probe.Action, link protocol.Link, p packet) {
	s.order(probe.Order{Do: action, Data: frame(link, unix.ETH_P_IP, p.bytes())})
}

// sentBytes is what the guest has taken from the workload's tap, in all its tenancies.
func (s tenancy) sentBytes() int {
	_, counts, _ := strings.Cut(s.read("net/dev"), network.WorkloadTap+":")
	return must(strconv.Atoi(strings.Fields(counts)[8]))(s.t)
}

type succession struct {
	*arena
	guarded bool
}

// after makes a trial. leave returns the function that looks for its mark. With reused, the trial
// fails unless the slot is used again.
func (s succession) after(name string, reused bool, leave func(first tenancy) (look func(next tenancy) string)) trial {
	return trial{name, func(t *testing.T) string {
		enter := func() tenancy {
			s.awaitSpares(t)
			b, pid := s.probed(t, api.CreateRequest{Access: api.Access{Egress: &openPolicy}})
			return tenancy{b, pid}
		}
		first := enter()
		s.awaitSpares(t)
		eventually(t, func() error { return unless(s.vacantSlots(t) == 0, "a slot is vacant") })
		if !s.guarded {
			first.inNamespace(func() error {
				const dir = "/proc/sys/net/ipv4/"
				return errors.Join(os.WriteFile(dir+"tcp_no_metrics_save", []byte("0"), 0), os.WriteFile(dir+"ip_no_pmtu_disc", []byte("0"), 0),
					os.WriteFile(dir+"tcp_max_tw_buckets", []byte("1000"), 0))
			})
		}
		namespace := must(os.Open(first.proc("ns/net")))(t) // so that no other gets its number
		defer namespace.Close()
		look := leave(first)
		if !s.guarded {
			return look(first)
		}
		first.delete()
		s.wantNoStrays(t)
		enter() // in the spare slot, whose replacement is the one that was left
		next := enter()
		if same := os.SameFile(must(namespace.Stat())(t), must(os.Stat(next.proc("ns/net")))(t)); reused && !same {
			t.Fatal("the slot was not used again, so the trial shows nothing")
		} else if t.Log("the slot was used again:", same); !same {
			return ""
		}
		return look(next)
	}}
}

func unless(holds bool, failure string) error {
	if holds {
		return nil
	}
	return errors.New(failure)
}

func reuseTrials(t *testing.T, a *arena, guarded bool) []trial {
	s, link, guest := succession{a, guarded}, protocol.WorkloadLink, protocol.WorkloadLink.GuestIP
	const site, hangsUp, floods = "203.0.113.30", "203.0.113.30:7001", "203.0.113.30:7002"
	go acceptEach(a.listen(t, hangsUp), func(conn net.Conn) { _, _ = io.WriteString(conn, contraband) })
	go acceptEach(a.listen(t, floods), func(conn net.Conn) {
		for block, err := []byte(strings.Repeat(contraband, 1000)), error(nil); err == nil; {
			_, err = conn.Write(block)
		}
	})
	echo := a.remote.listenUDP(t, hangsUp)
	go func() {
		for _, from, err := echo.ReadFrom(nil); err == nil; _, from, err = echo.ReadFrom(nil) {
			_, _ = echo.WriteTo([]byte(contraband), from)
		}
	}()
	sockets := func(next tenancy) string {
		table := next.read("net/tcp") + next.read("net/udp")
		return effectIf(strings.Contains(table, "1E7100CB:"), "a socket for %s is left:\n%s", site, table)
	}
	converse := func(first tenancy) {
		equal(first.t, "the answer", say(first.connect(hangsUp), ""), contraband)
		open := regexp.MustCompile(`1E7100CB:\w+ \S+ 0[1-5]`) // by the states' numbers
		eventually(first.t, func() error { return unless(!open.MatchString(first.read("net/tcp")), "it is still open") })
	}
	return []trial{
		s.after("a file in its slot", true, func(first tenancy) func(tenancy) string {
			check(first.t, os.WriteFile(first.proc("cwd/"+contraband), nil, 0o600))
			return func(next tenancy) string {
				_, err := os.Lstat(next.proc("cwd/" + contraband))
				return effectIf(err == nil, "the file is there")
			}
		}),
		s.after("a connection that the node has closed", true, func(first tenancy) func(tenancy) string {
			converse(first)
			return sockets
		}),
		s.after("a flow of datagrams", true, func(first tenancy) func(tenancy) string {
			first.order(probe.Order{Do: probe.Datagram, Address: hangsUp, Data: []byte(contraband)})
			eventually(first.t, func() error { return unless(sockets(first) != "", "the answer has not come") })
			return sockets
		}),
		s.after("data on its way in", true, func(first tenancy) func(tenancy) string {
			go io.Copy(io.Discard, first.connect(floods)) //nolint:errcheck // it ends with the sandbox
			eventually(first.t, func() error { return unless(first.sentBytes() > 200<<10, "the flood has not begun") })
			check(first.t, syscall.Kill(first.pid, syscall.SIGSTOP))
			time.Sleep(time.Second) // for the tap's queue to fill
			before := first.sentBytes()
			return func(next tenancy) string {
				return effectIf(next.sentBytes()-before > 1000, "the next guest was sent %d bytes", next.sentBytes()-before) + sockets(next)
			}
		}),
		s.after("half a packet", false, func(first tenancy) func(tenancy) string {
			tail := datagram(guest, site)
			tail.payload, tail.fragment = tail.payload[8:], 1
			first.send(probe.Frame, link, tail)
			return func(next tenancy) string {
				return effectIf(!strings.Contains(next.read("net/sockstat"), "FRAG: inuse 0 "), "a fragment waits for the rest")
			}
		}),
		s.after("a smaller packet size", true, func(first tenancy) func(tenancy) string {
			answer := packet{from: link.HostIP, to: guest, kind: unix.IPPROTO_ICMP, payload: make([]byte, 8)}
			tooBig := withChecksum(append([]byte{3, 4, 0, 0, 0, 0, 600 >> 8, 600 & 0xff}, answer.bytes()...), 2)
			first.send(probe.Frame, link, packet{from: guest, to: link.HostIP, kind: unix.IPPROTO_ICMP, payload: tooBig})
			return func(next tenancy) (effect string) {
				next.inNamespace(func() error {
					routes, err := netlink.RouteGet(net.ParseIP(guest))
					effect = effectIf(err == nil && routes[0].MTU != 0, "the route to the guest is %+v", routes)
					return err
				})
				return effect
			}
		}),
		s.after("the speed of its link", true, func(first tenancy) func(tenancy) string {
			converse(first)
			return func(next tenancy) (effect string) {
				next.inNamespace(func() error {
					metrics, err := netlink.GenlFamilyGet("tcp_metrics")
					if err != nil {
						return err
					}
					request := nl.NewNetlinkRequest(int(metrics.ID), unix.NLM_F_DUMP)
					request.AddData(&nl.Genlmsg{Command: 1, Version: 1})
					peers, err := request.Execute(unix.NETLINK_GENERIC, 0)
					effect = effectIf(len(peers) > 0, "TCP remembers %d peers", len(peers))
					return err
				})
				return effect
			}
		}),
		s.after("neighbours that it has made up", true, func(first tenancy) func(tenancy) string {
			for action, link := range map[probe.Action]protocol.Link{probe.Frame: link, probe.Control: protocol.ControlLink} {
				stranger := strings.TrimSuffix(link.GuestIP, "2") + "77"
				ask := slices.Concat([]byte{0, 1, 8, 0, 6, 4, 0, 1}, []byte{6, 0, 0, 0, 0, 6}, net.ParseIP(stranger).To4(), make([]byte, 6), net.ParseIP(link.HostIP).To4())
				first.order(probe.Order{Do: action, Data: frame(link, unix.ETH_P_ARP, ask)})
				first.send(action, link, datagram(stranger, link.HostIP))
			}
			before := first.read("net/arp")
			return func(next tenancy) string {
				return effectIf(strings.Contains(before+next.read("net/arp"), ".77 "), "the neighbours were %s", before)
			}
		}),
		s.after("the death of its VMM", false, func(first tenancy) func(tenancy) string {
			check(first.t, syscall.Kill(first.pid, syscall.SIGKILL))
			eventually(first.t, func() error { return unless(first.get().State == api.StateFailed, "it has not failed") })
			return func(tenancy) string { return "a slot was used again after its VMM had ended by itself" }
		}),
		s.after("its cgroup's settings", true, func(first tenancy) func(tenancy) string {
			path := func(of tenancy, name string) string {
				return filepath.Join("/sys/fs/cgroup", strings.TrimSpace(strings.TrimPrefix(of.read("cgroup"), "0::")), name)
			}
			settings := func(of tenancy, names ...string) (all string) {
				for _, name := range names {
					all += string(must(os.ReadFile(path(of, name)))(of.t))
				}
				return all
			}
			if !hasCgroupV2() {
				first.t.Skip("the host has no cgroup v2; `make containment-lab` runs this")
			}
			fixed := []string{"memory.max", "cpu.max", "cpu.weight", "pids.max"}
			usual := settings(first, fixed...)
			// As for a tenant with many VMs. The next one's weight depends on how many of its tenant's are busy.
			const least = "default 1\n"
			check(first.t, os.WriteFile(path(first, "io.weight"), []byte(least), 0))
			return func(next tenancy) string {
				got := settings(next, fixed...)
				return effectIf(got != usual, "the settings are %q, and should be %q", got, usual) +
					effectIf(settings(next, "io.weight") == least, "it has the last one's weight at the disk")
			}
		}),
	}
}
