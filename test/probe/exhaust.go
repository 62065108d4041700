package probe

import (
	"errors"
	"os"
	"runtime"
	"runtime/debug"
	"sync"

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
