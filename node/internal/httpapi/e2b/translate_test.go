package e2b

import (
	"errors"
	"math/rand/v2"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/node/internal/observe/activity"
)

func TestAllowBeatsDeny(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	ranges := func() (texts []string) {
		for range random.IntN(4) {
			texts = append(texts, netip.PrefixFrom(netip.AddrFrom4([4]byte{203, 0, 113, byte(random.Uint32())}), 24+random.IntN(9)).String())
		}
		return texts
	}
	has := func(entries []string, address netip.Addr) bool {
		return slices.ContainsFunc(entries, func(entry string) bool {
			prefix, _ := parseRange(entry)
			return prefix.Contains(address)
		})
	}
	for round := range 200 {
		o := outbound{AllowOut: ranges(), DenyOut: ranges()}
		if round%4 == 0 {
			o.DenyOut = append(o.DenyOut, allTraffic)
		}
		policy, err := o.policy(false)
		if err != nil {
			t.Fatal(err)
		}
		for last := range 256 {
			address := netip.AddrFrom4([4]byte{203, 0, 113, byte(last)})
			admitted := !has(policy.Deny, address) && (policy.Mode == api.EgressOpen || has(policy.Allow, address))
			if admitted != (has(o.AllowOut, address) || !has(o.DenyOut, address)) {
				t.Fatalf("%+v became %+v, which is wrong about %s", o, policy, address)
			}
		}
	}
}

func TestNoStepCanWriteAnInstructionOfItsOwn(t *testing.T) {
	const hostile = "x\nRUN injected"
	hash := strings.Repeat("a", 64)
	for kind, args := range map[string][]string{
		"RUN": {"true", "me"}, "USER": {"me"}, "WORKDIR": {"/a"}, "ENV": {"A", "b"}, "COPY": {"a", "/b", "me", "0644"},
	} {
		for i := range args {
			changed := slices.Clone(args)
			changed[i] = hostile
			s := &script{user: "root"}
			if s.addStep(step{Type: kind, Args: changed, FilesHash: hash}) == nil && strings.Contains(strings.Join(s.lines, ""), "\n") {
				t.Errorf("%s %q became %q", kind, changed, s.lines)
			}
		}
	}
}

func TestAFailureIsTracedToItsStep(t *testing.T) {
	steps := []string{"base", "1", "1", "2"}
	for text, want := range map[string]string{"steps:3: RUN failed": "1", "steps:1: no image": "base", "steps:9": "finalize", "not ready": "finalize"} {
		if got := stepOf(steps, errors.New(text)); got != want {
			t.Errorf("%q is of the step %s, want %s", text, got, want)
		}
	}
}

func TestALongLogKeepsItsOffsets(t *testing.T) {
	b, line := &activity.Log{}, strings.Repeat("x", 4<<10)
	for range 999 {
		b.Add(line)
	}
	b.Add("last")
	var lines []logEntry
	for {
		more := logPage(b, len(lines), time.Time{})
		if lines = append(lines, more...); len(more) == 0 {
			break
		}
	}
	if len(lines) != 1000 || lines[999].Message != "last" || lines[0].Level != "debug" {
		t.Errorf("a poller got %d lines, of which the first is %.40v", len(lines), lines[0])
	}
}
