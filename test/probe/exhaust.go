package probe

import (
	"crypto/rand"
	"errors"
	"os"
	"runtime"
	"runtime/debug"
	"sync"
	"time"

	"github.com/miekg/dns"
	"golang.org/x/sys/unix"
)

func spin() error {
	// With processors to spare, the probe goes on taking orders.
	runtime.GOMAXPROCS(runtime.GOMAXPROCS(0) + 1)
	go func() {
		for n := 0; ; n++ {
			_ = n
		}
	}()
	return nil
}

// lookUp waits for no answer.
func lookUp(server, domain string, perSecond int) error {
	conn, err := dial("udp", server)
	if err != nil {
		return err
	}
	go func() {
		for range time.Tick(time.Second / 10) {
			for range perSecond / 10 {
				query, _ := new(dns.Msg).SetQuestion(rand.Text()+"."+domain, dns.TypeA).Pack()
				_, _ = conn.Write(query)
			}
		}
	}()
	return nil
}

func takeMemory() error {
	for {
		const flags = unix.MAP_PRIVATE | unix.MAP_ANONYMOUS | unix.MAP_POPULATE
		if _, err := unix.Mmap(-1, 0, 8<<20, unix.PROT_READ|unix.PROT_WRITE, flags); err != nil {
			return err
		}
	}
}

// takeThreads ends with the process, since Go dies when it is refused a thread.
func takeThreads() error {
	debug.SetMaxThreads(1 << 30)
	debug.SetTraceback("none")
	for {
		var started sync.WaitGroup
		started.Add(1)
		go func() {
			runtime.LockOSThread()
			started.Done()
			select {}
		}()
		started.Wait()
	}
}

func fillDisk() error {
	file, err := os.Create("/fill")
	if err != nil {
		return err
	}
	defer file.Close()
	for block := make([]byte, 1<<20); err == nil; {
		block[0]++
		_, err = file.Write(block)
	}
	if errors.Is(err, unix.ENOSPC) {
		return file.Sync()
	}
	return err
}
