package main

import (
	"cmp"
	"errors"
	"strconv"
	"strings"

	"github.com/spf13/pflag"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/size"
)

// addIngressFlags leaves *to nil unless a flag is given, as addLimitFlags does.
func addIngressFlags(flags *pflag.FlagSet, to **api.Ingress) {
	change := func(f func(i *api.Ingress, text string) error) func(string) error {
		return func(text string) error {
			*to = cmp.Or(*to, &api.Ingress{})
			return f(*to, text)
		}
	}
	flags.Func("public", "let anyone reach these `PORTS` without the token: a list such as 80,8080, all, or none", change(func(i *api.Ingress, text string) error {
		switch text {
		case "none":
			i.Public, i.PublicPorts = false, nil
		case "all":
			i.Public = true
		default:
			if addPorts(&i.PublicPorts, text) != nil {
				return errors.New("write ports from 1 to 65535, such as 80,8080, or all, or none")
			}
		}
		return nil
	}))
	flags.Func("https", "speak TLS to these `PORTS`; this and --public together replace its settings for ports", change(func(i *api.Ingress, text string) error {
		return addPorts(&i.HTTPSPorts, text)
	}))
}

func addPorts(to *[]int, list string) error {
	for word := range strings.SplitSeq(list, ",") {
		port, err := parsePort(strings.TrimSpace(word), 1)
		if err != nil {
			return err
		}
		*to = append(*to, port)
	}
	return nil
}

func addLimitFlags(flags *pflag.FlagSet, to **api.Limits) {
	add := func(name, usage string, parse func(string) (int64, error), set func(*api.Limits, int64)) {
		flags.Func(name, usage, func(text string) error {
			value, err := parse(strings.TrimSuffix(text, "/s"))
			if err != nil {
				return err
			}
			if value <= 0 {
				return errors.New("a limit is above zero; the node's own is the most")
			}
			if *to == nil {
				*to = &api.Limits{}
			}
			set(*to, value)
			return nil
		})
	}
	count := func(text string) (int64, error) {
		n, err := strconv.ParseInt(text, 10, 32)
		if err != nil {
			return 0, errors.New("write a whole number, such as 500")
		}
		return n, nil
	}
	add("network-rate", "limit traffic to `SIZE` a second, in each direction", size.Parse, func(l *api.Limits, n int64) { l.NetworkBytesPerSecond = n })
	add("connections", "allow `N` connections at once, in each direction", count, func(l *api.Limits, n int64) { l.Connections = int(n) })
	add("disk-rate", "limit disk reads and writes to `SIZE` a second", size.Parse, func(l *api.Limits, n int64) { l.DiskBytesPerSecond = n })
	add("disk-ops", "limit disk reads and writes to `N` a second", count, func(l *api.Limits, n int64) { l.DiskOpsPerSecond = n })
}
