package main

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/cmd/kiln/internal/envfile"
	"github.com/kilnvm/kiln/internal/size"
)

const many = math.MaxInt

// arity accepts from least to most arguments.
func arity(least, most int) cobra.PositionalArgs {
	return func(cmd *cobra.Command, args []string) error {
		usage := strings.TrimSuffix(cmd.UseLine(), " [flags]")
		switch {
		case len(args) < least:
			return usagef("too few arguments for: %s", usage)
		case len(args) > most:
			return usagef("unexpected argument %q for: %s", args[most], usage)
		}
		return nil
	}
}

// A parsedFlag is a flag that set reads, and whose help calls its value kind.
type parsedFlag struct {
	kind string
	set  func(text string) error
}

func (f parsedFlag) Type() string          { return f.kind }
func (parsedFlag) String() string          { return "" }
func (f parsedFlag) Set(text string) error { return f.set(text) }

// bytesFlag is a size such as 512MiB or 2G.
func bytesFlag(to *int64) parsedFlag {
	return parsedFlag{"size", func(text string) (err error) {
		*to, err = size.Parse(text)
		return err
	}}
}

// secondsFlag is a duration. It rounds up to whole seconds, so that a short one
// does not become zero, which means never.
func secondsFlag(to *int64) parsedFlag {
	return parsedFlag{"duration", func(text string) error {
		seconds, err := parseSeconds(text)
		*to = int64(math.Ceil(seconds))
		return err
	}}
}

// exactSecondsFlag is a duration that keeps its fraction.
func exactSecondsFlag(to *float64) parsedFlag {
	return parsedFlag{"duration", func(text string) (err error) {
		*to, err = parseSeconds(text)
		return err
	}}
}

// parseSeconds reads Go's durations, days, and bare seconds.
func parseSeconds(text string) (float64, error) {
	const day, longest = 24 * 60 * 60, 10 * 365 * 24 * 60 * 60
	number, days := strings.CutSuffix(text, "d")
	seconds, err := strconv.ParseFloat(number, 64)
	if err != nil {
		var d time.Duration
		d, err = time.ParseDuration(text)
		seconds = d.Seconds()
	} else if days {
		seconds *= day
	}
	if err != nil || math.IsNaN(seconds) || seconds < 0 || seconds > longest {
		return 0, errors.New("write a time of up to ten years, such as 90s, 15m, 1h30m or 7d")
	}
	return seconds, nil
}

// agoFlag is a time, or a duration before now.
func agoFlag(to *time.Time) parsedFlag {
	return parsedFlag{"time", func(text string) (err error) {
		if seconds, err := parseSeconds(text); err == nil {
			*to = time.Now().Add(-time.Duration(seconds * float64(time.Second)))
		} else if *to, err = time.Parse(time.RFC3339, text); err != nil {
			return errors.New("write a time such as 2026-01-31T14:00:00Z, or how long ago, such as 15m or 2d")
		}
		return nil
	}}
}

// labelsFlag collects KEY=VALUE pairs, one to a flag.
func labelsFlag(to *map[string]string) parsedFlag {
	return parsedFlag{"KEY=VALUE", func(text string) error {
		key, value, ok := strings.Cut(text, "=")
		if !ok || key == "" {
			return errors.New("write KEY=VALUE")
		}
		if *to == nil {
			*to = map[string]string{}
		}
		(*to)[key] = value
		return nil
	}}
}

// choiceFlag is one of a few words.
type choiceFlag[T ~string] struct {
	to    *T
	words []T
}

func choice[T ~string](to *T, words ...T) choiceFlag[T] { return choiceFlag[T]{to, words} }

func (f choiceFlag[T]) String() string { return string(*f.to) }

func (f choiceFlag[T]) Type() string {
	words := make([]string, len(f.words))
	for i, word := range f.words {
		words[i] = string(word)
	}
	return strings.Join(words, "|")
}

func (f choiceFlag[T]) Set(text string) error {
	if !slices.Contains(f.words, T(text)) {
		return fmt.Errorf("choose one of %s", f.Type())
	}
	*f.to = T(text)
	return nil
}

// checkpointFlag is SANDBOX:CHECKPOINT.
type checkpointFlag struct{ to **api.CheckpointRef }

func (checkpointFlag) Type() string   { return "ID:CHECKPOINT" }
func (checkpointFlag) String() string { return "" }

func (f checkpointFlag) Set(text string) error {
	sandbox, checkpoint, _ := strings.Cut(text, ":")
	if sandbox == "" || checkpoint == "" {
		return errors.New("write a sandbox's id, a colon, and a checkpoint's id or name, or latest")
	}
	*f.to = &api.CheckpointRef{Sandbox: sandbox, Checkpoint: checkpoint}
	return nil
}

type envFlags struct{ files, variables []string }

func (e *envFlags) add(flags *pflag.FlagSet) {
	flags.StringArrayVarP(&e.variables, "env", "e", nil, "set a variable: `NAME=VALUE`, or NAME to pass on your own")
	flags.StringArrayVar(&e.files, "env-file", nil, "read variables from `FILE`, one to a line")
}

func (e *envFlags) read() (map[string]string, error) { return envfile.Merge(e.files, e.variables) }

func addLifecycleFlags(flags *pflag.FlagSet, l *api.Lifecycle) {
	flags.Var(secondsFlag(&l.TimeoutSeconds), "timeout", "how long it may run; 0 is for ever")
	flags.Var(choice(&l.OnTimeout, api.OnTimeoutDelete, api.OnTimeoutPause, api.OnTimeoutPauseDisk), "on-timeout", "what happens then; at first, delete")
	flags.Var(secondsFlag(&l.IdleSeconds), "idle", "pause it after this long with no command or file call; 0 is never")
	flags.BoolVar(&l.AutoResume, "auto-resume", false, "let a command or file call resume it")
	flags.Var(secondsFlag(&l.CheckpointIntervalSeconds), "checkpoint-every", "take rolling checkpoints this often; 0 is never")
	flags.Var(retentionFlag(&l.RetentionSeconds), "retention", "delete it once it has been paused or failed this long; at first, as its tenant or node says, which by default keep it")
	addSleepFlags(flags, l)
}

func addAccessFlags(flags *pflag.FlagSet, a *api.Access) {
	addEgressFlags(flags, &a.Egress)
	addProxyFlag(flags, &a.Proxy)
	addIngressFlags(flags, &a.Ingress)
	addLimitFlags(flags, &a.Limits)
	addLoginFlags(flags, a)
}

func addWaitFlag(flags *pflag.FlagSet, to *api.Durability) {
	flags.Var(choice(to, api.DurabilityLocal, api.DurabilityStored), "wait", "return once it is on the node's disk, or in a store that outlives the host; the default is local, but for a pause in a fleet")
}

func addWaitForRoomFlag(flags *pflag.FlagSet, seconds *int64) {
	flags.Var(secondsFlag(seconds), "wait-for-room", "if the node or the quota is full, wait this long in turn, up to 1h")
}

func addJSONFlag(flags *pflag.FlagSet) { flags.Bool("json", false, "print JSON") }

func addJSONLinesFlag(flags *pflag.FlagSet) {
	flags.Bool("json", false, "print each as a line of JSON")
}

func addRangeFlags(flags *pflag.FlagSet, since, until *time.Time) {
	flags.Var(agoFlag(since), "since", "from this time, or this long ago")
	flags.Var(agoFlag(until), "until", "up to this time, or this long ago")
}
