package linelog

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"io/fs"
	"iter"
	"os"
	"slices"
	"time"
)

// Each yields the lines of some logs, oldest first, until yield returns false. Given a
// tenant, it leaves out the files that are another's, but yield must still look at each line.
func Each[T any](ctx context.Context, tenant string, yield func(T) bool, logs ...*Log[T]) (failure error) {
	var all []iter.Seq[T]
	for _, l := range logs {
		for _, files := range l.filesFor(tenant) {
			all = append(all, func(yield func(T) bool) {
				for _, f := range files {
					if more, err := readFile(ctx, f, yield); err != nil || !more {
						failure = errors.Join(failure, err)
						return
					}
				}
			})
		}
	}
	merge(all, logs[0].timeOf)(yield)
	return errors.Join(failure, ctx.Err())
}

// filesFor lists, for each tenant in turn, the files that may have lines of the given one.
func (l *Log[T]) filesFor(tenant string) (all [][]file) {
	l.mu.Lock()
	defer l.mu.Unlock()
	owners := []string{"", tenant}
	if tenant == "" {
		owners = slices.Sorted(l.files.Parties())
	}
	for _, owner := range owners {
		var files []file
		for f := range l.files.Of(owner) {
			files = append(files, *f)
		}
		all = append(all, files)
	}
	return all
}

func readFile[T any](ctx context.Context, f file, yield func(T) bool) (more bool, err error) {
	content, err := os.Open(f.path)
	if errors.Is(err, fs.ErrNotExist) {
		return true, nil // it has aged out meanwhile
	}
	if err != nil {
		return false, err
	}
	defer content.Close()
	lines := bufio.NewScanner(content)
	lines.Buffer(nil, int(f.size)+bufio.MaxScanTokenSize) // a power cut can leave a long run of zeros
	for lines.Scan() {
		var value T
		if ctx.Err() != nil || json.Unmarshal(lines.Bytes(), &value) == nil && !yield(value) {
			return false, nil
		}
	}
	return true, lines.Err()
}

// merge yields the values of sequences by their times.
func merge[T any](all []iter.Seq[T], timeOf func(T) time.Time) iter.Seq[T] {
	switch len(all) {
	case 0:
		return func(func(T) bool) {}
	case 1:
		return all[0]
	}
	return func(yield func(T) bool) {
		next, stop := iter.Pull(merge(all[len(all)/2:], timeOf))
		defer stop()
		other, more := next()
		for value := range merge(all[:len(all)/2], timeOf) {
			for ; more && timeOf(other).Before(timeOf(value)); other, more = next() {
				if !yield(other) {
					return
				}
			}
			if !yield(value) {
				return
			}
		}
		for more && yield(other) {
			other, more = next()
		}
	}
}
