package guest

import (
	"errors"
	"log"
	"time"

	"github.com/kilnvm/kiln/internal/guest/containers"
	"github.com/kilnvm/kiln/internal/guest/trust"
)

// newcomerPatience bounds the wait for a look, which a mount under /opt can hang.
const newcomerPatience = 10 * time.Second

// newcomers gives the CA to what has been installed since the last command, and keeps no
// roots where the system does: Java, and the runtimes of containers.
type newcomers struct {
	// idle holds a value while no look is under way, and guards java.
	idle chan struct{}
	java trust.Java
}

func newNewcomers() *newcomers {
	n := &newcomers{idle: make(chan struct{}, 1)}
	n.idle <- struct{}{}
	return n
}

// look comes before each command, whose variables env is.
func (n *newcomers) look(env []string) {
	late := time.NewTimer(newcomerPatience)
	defer late.Stop()
	select {
	case <-n.idle:
	case <-late.C:
		return
	}
	done := make(chan struct{})
	go func() {
		if certificate := trust.Installed("/"); certificate != "" {
			if err := errors.Join(containers.Intercept(), n.java.Update("/", certificate, env)); err != nil {
				log.Print(err)
			}
		}
		n.idle <- struct{}{}
		close(done)
	}()
	select {
	case <-done:
	case <-late.C:
	}
}
