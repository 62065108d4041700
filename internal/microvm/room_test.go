package microvm

import (
	"bytes"
	"context"
	"errors"
	"math"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/kilnvm/kiln/internal/guest/protocol"
	"github.com/kilnvm/kiln/internal/guest/protocol/guestv1"
	"github.com/kilnvm/kiln/internal/vmm"
)

func TestABadListOfFreeExtentsChangesNothing(t *testing.T) {
	const block, size = 4096, 4 * 4096
	good := &guestv1.Extent{Offset: block, Length: block}
	for name, bad := range map[string][]*guestv1.Extent{
		"none":         nil,
		"before it":    {{Offset: -block, Length: 2 * block}},
		"beyond it":    {{Offset: size - block, Length: block + 1}},
		"empty":        {{}},
		"negative":     {{Offset: block, Length: -1}},
		"wrapping":     {{Offset: math.MaxInt64, Length: math.MaxInt64}},
		"far too many": slices.Repeat([]*guestv1.Extent{good}, protocol.MaxFreeExtents),
	} {
		path, want := filepath.Join(t.TempDir(), "disk"), bytes.Repeat([]byte{1}, size)
		if err := os.WriteFile(path, want, 0o600); err != nil {
			t.Fatal(err)
		}
		err := punch(t.Context(), path, append([]*guestv1.Extent{good}, bad...))
		if bad == nil {
			clear(want[block : 2*block])
		}
		if got, _ := os.ReadFile(path); (err == nil) != (bad == nil) || !bytes.Equal(got, want) {
			t.Errorf("%s: the error is %v, and the disk is right: %v", name, err, bytes.Equal(got, want))
		}
	}
}

func TestAnOldAgentIsAskedInVain(t *testing.T) {
	old := httptest.NewServer(http.NotFoundHandler())
	defer old.Close()
	slot := &vmm.Slot{Dir: t.TempDir(), Process: &vmm.Process{}}
	vm := &VM{Slot: slot, controls: newControls(nil), Agent: newAgent(func(context.Context) (net.Conn, error) {
		return net.Dial("tcp", old.Listener.Addr().String())
	}, "")}
	defer vm.Close()
	if err := errors.Join(vm.Trim(t.Context()), vm.Reclaim(t.Context())); err != nil {
		t.Error(err)
	}
}
