// Package notify is a node's dealings with systemd: readiness, the watchdog, time to stop,
// passed sockets and the journal. Outside systemd it does nothing.
package notify

import (
	"context"
	"crypto/tls"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"os"
	"sync"
	"time"

	"github.com/coreos/go-systemd/v22/daemon"

	"github.com/kilnvm/kiln/internal/retry"
)

// Systemd is the service manager, if there is one.
type Systemd struct {
	socket   string
	watchdog time.Duration // zero if there is none
	log      *slog.Logger
}

// Open takes systemd's variables out of the environment, so that the programs
// that the node starts cannot speak for it.
func Open(log *slog.Logger) *Systemd {
	watchdog, err := daemon.SdWatchdogEnabled(true)
	if err != nil {
		log.Warn("systemd's watchdog will not be fed", "error", err)
	}
	s := &Systemd{socket: os.Getenv("NOTIFY_SOCKET"), watchdog: watchdog, log: log}
	os.Unsetenv("NOTIFY_SOCKET")
	return s
}

// Ready says that the node at url serves, and feeds the watchdog for as long as
// it answers. The result says that the node is stopping.
func (s *Systemd) Ready(url string) (stopping func()) {
	s.send(daemon.SdNotifyReady + "\nSTATUS=Serving at " + url)
	ctx, cancel := context.WithCancel(context.Background())
	var feeder sync.WaitGroup
	if s.watchdog > 0 {
		feeder.Go(func() { s.feed(ctx, url) })
	}
	return func() {
		cancel()
		feeder.Wait()
		s.send(daemon.SdNotifyStopping)
	}
}

// Pausing shows how far a node that stops has come, and asks for the time that its next step may
// take. systemd keeps a limit that is later.
func (s *Systemd) Pausing(paused, total int, next time.Duration) {
	s.send(fmt.Sprintf("STATUS=Paused %d of %d sandboxes\nEXTEND_TIMEOUT_USEC=%d", paused, total, next.Microseconds()))
}

func (s *Systemd) feed(ctx context.Context, url string) {
	// The node asks itself and sends no secret. Its certificate need not name the
	// address that it listens on.
	client := &http.Client{
		Timeout:   s.watchdog / 2,
		Transport: &http.Transport{TLSClientConfig: &tls.Config{InsecureSkipVerify: true}},
	}
	defer client.CloseIdleConnections()
	probe, err := http.NewRequestWithContext(ctx, http.MethodGet, url+"/healthz", nil)
	if err != nil {
		s.log.Warn("systemd's watchdog will not be fed", "error", err)
		return
	}
	for {
		if resp, err := client.Do(probe); err == nil {
			resp.Body.Close()
			s.send(daemon.SdNotifyWatchdog)
		} else if ctx.Err() == nil {
			s.log.Warn("the node does not answer its own health check", "error", err)
		}
		if retry.Sleep(ctx, s.watchdog/4) != nil {
			return
		}
	}
}

// send is daemon.SdNotify, which works only while the variable is still set.
func (s *Systemd) send(state string) {
	if s.socket == "" {
		return
	}
	conn, err := net.Dial("unixgram", s.socket)
	if err == nil {
		defer conn.Close()
		_, err = conn.Write([]byte(state))
	}
	if err != nil {
		s.log.Warn("cannot notify systemd", "error", err)
	}
}
