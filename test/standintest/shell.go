package standintest

import (
	"crypto/md5"
	"crypto/rand"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"
)

// shell runs commands that are parted by semicolons, and each of which may end in >FILE.
// What is under /dev/shm is memory, and all other files are on the disk or a volume. The caller has
// entered the VM.
func (a agent) shell(script string) (output []byte, err error) {
	for line := range strings.SplitSeq(script, ";") {
		command, target, redirected := strings.Cut(line, ">")
		printed, err := a.run(strings.Fields(command))
		if err == nil && redirected {
			printed, err = nil, a.write(strings.TrimSpace(target), printed)
		}
		if output = append(output, printed...); err != nil {
			return output, err
		}
	}
	return output, nil
}

func (a agent) run(words []string) (printed []byte, err error) {
	if len(words) == 0 {
		return nil, nil
	}
	switch program, arguments := words[0], words[1:]; program {
	case ":", "sync":
	case "echo":
		printed = []byte(strings.Join(arguments, " ") + "\n")
	case "hostname":
		printed = []byte(a.vm.memory.Hostname + "\n")
	case "nproc":
		printed = fmt.Appendln(nil, a.vm.memory.CPUs)
	case "free": // in MiB, and nothing else
		printed = fmt.Appendln(nil, (a.vm.memory.Boot+a.vm.memory.Added)>>20)
	case "head": // -cBYTES /dev/urandom
		count, err := strconv.ParseUint(strings.TrimPrefix(strings.TrimSuffix(strings.Join(arguments, " "), " /dev/urandom"), "-c"), 10, 28)
		printed = make([]byte, count)
		rand.Read(printed)
		return printed, err
	case "cat", "md5sum":
		for _, path := range arguments {
			content, err := a.vm.readFile(path)
			if err != nil {
				return printed, err
			}
			if program == "md5sum" {
				content = fmt.Appendf(nil, "%x  %s\n", md5.Sum(content), path)
			}
			printed = append(printed, content...)
		}
	case "ls": // of /dev/shm, of the disk, or of a volume
		for _, path := range slices.Sorted(maps.Keys(a.vm.tableOf(strings.Join(arguments, "") + "/"))) {
			if path != systemFile {
				printed = fmt.Appendln(printed, path)
			}
		}
	case "rm":
		for _, path := range arguments {
			err = errors.Join(err, a.vm.writeFile(path, nil))
		}
	case "fsck":
		err = a.vm.check()
	case "reboot":
		time.AfterFunc(100*time.Millisecond, func() { a.vm.exit("the guest stopped: its kernel rebooted") })
	default:
		err = fmt.Errorf("%s: not found", program)
	}
	return printed, err
}

func (a agent) write(path string, content []byte) error {
	if path == "/dev/console" {
		a.vm.slot.Process.Console.Follow(strings.NewReader(string(content)))
		return nil
	}
	return a.vm.writeFile(path, append([]byte{}, content...))
}
