package vmm

import (
	"slices"

	"golang.org/x/sys/unix"
)

// HostErrors are those by which a host's disk or file system fails. A guest's bad request
// gives others: a write to its read-only disk gives EBADF or EPERM.
var HostErrors = []unix.Errno{unix.EIO, unix.ENOSPC, unix.EDQUOT, unix.EROFS, unix.EUCLEAN, unix.EBADMSG, unix.ENXIO, unix.ENODEV}

// PagerErrors are those of a file whose pager has died.
var PagerErrors = []unix.Errno{unix.ENOTCONN, unix.ECONNABORTED}

// ReportDiskError is for a driver whose VMM has failed a request to one of the guest's disks.
// If the host is at fault, it ends the VM: a file system that has lost a write would go on to
// acknowledge others that it loses too. The disk stays as after a power cut.
func (s *Slot) ReportDiskError(errno unix.Errno) {
	if slices.Contains(PagerErrors, errno) {
		s.Process.TerminateBecause(pagerDied)
	}
	if !slices.Contains(HostErrors, errno) || !s.diskError.CompareAndSwap(0, uint32(errno)) {
		return
	}
	select {
	case s.slots.diskErrors <- errno:
	default:
	}
	s.Process.TerminateBecause("the host's disk failed one of its reads or writes (" + errno.Error() + "), so the node ended its VM; once the disk works again, a boot has all that was synced before")
}

// DiskError returns the error for which ReportDiskError has ended the VM, if it has.
func (s *Slot) DiskError() error {
	if errno := s.diskError.Load(); errno != 0 {
		return unix.Errno(errno)
	}
	return nil
}

// DiskErrors tells of the errors by which the host's disk has failed a guest. While one is
// unread, others are dropped.
func (s *Slots) DiskErrors() <-chan error { return s.diskErrors }
