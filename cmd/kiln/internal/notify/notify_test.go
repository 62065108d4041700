package notify

import (
	"log/slog"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"testing"
	"time"
)

func TestReadyWatchdogStopping(t *testing.T) {
	socket := filepath.Join(t.TempDir(), "s")
	systemd, err := net.ListenPacket("unixgram", socket)
	if err != nil {
		t.Fatal(err)
	}
	defer systemd.Close()
	if err := systemd.SetDeadline(time.Now().Add(time.Minute)); err != nil {
		t.Fatal(err)
	}
	next := func() string {
		message := make([]byte, 256)
		n, _, err := systemd.ReadFrom(message)
		if err != nil {
			t.Fatal(err)
		}
		return string(message[:n])
	}
	node := httptest.NewTLSServer(http.NotFoundHandler())
	defer node.Close()
	t.Setenv("NOTIFY_SOCKET", socket)
	t.Setenv("WATCHDOG_USEC", "120000000")
	t.Setenv("WATCHDOG_PID", "")

	stopping := Open(slog.New(slog.DiscardHandler)).Ready(node.URL)
	if os.Getenv("NOTIFY_SOCKET") != "" {
		t.Error("child processes would inherit the socket")
	}
	for _, want := range []string{"READY=1\nSTATUS=Serving at " + node.URL, "WATCHDOG=1"} {
		if got := next(); got != want {
			t.Fatalf("got %q, want %q", got, want)
		}
	}
	stopping()
	if got := next(); got != "STOPPING=1" {
		t.Fatal(got)
	}
}
