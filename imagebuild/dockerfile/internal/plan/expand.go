package plan

import (
	"errors"
	"maps"
	"regexp"
	"slices"

	"github.com/moby/buildkit/frontend/dockerfile/instructions"
	"github.com/moby/buildkit/frontend/dockerfile/shell"
)

// maxPlan bounds the bytes that a Dockerfile's words expand to, with the settings that its
// images, stages and steps hold.
const maxPlan = 64 << 20

var errTooMuch = errors.New("the variables and settings come to more than the limit of 64 MiB")

func (f *File) spend(bytes int) error {
	if f.budget -= bytes; f.budget < 0 {
		return errTooMuch
	}
	return nil
}

// variables is a shell.EnvGetter.
type variables map[string]string

func (v variables) Get(name string) (string, bool) {
	value, ok := v[name]
	return value, ok
}

func (v variables) Keys() []string { return slices.Sorted(maps.Keys(v)) }

var reference = regexp.MustCompile(`\$\{?([\pL\pN_]+)(//)?`)

// checkExpansion refuses a word that could expand to too much. A few lines can double a
// variable until it fills the node's memory, and ${A//?/$A} squares it.
func (f *File) checkExpansion(word string, v variables) error {
	most, factor := float64(len(word)), 1.0
	for _, match := range reference.FindAllStringSubmatch(word, -1) {
		length := float64(len(v[match[1]]))
		if most += length; match[2] != "" {
			factor *= length + 1
		}
	}
	if most*factor > float64(f.budget) {
		return errTooMuch
	}
	return nil
}

func (f *File) expandWith(lexer *shell.Lex, word string, v variables) (string, error) {
	if err := f.checkExpansion(word, v); err != nil {
		return "", err
	}
	word, _, err := lexer.ProcessWord(word, v)
	return word, errors.Join(err, f.spend(len(word)))
}

func (f *File) expand(word string, v variables) (string, error) {
	return f.expandWith(f.lexer, word, v)
}

// expandAll replaces the variables in those parts of a command in which Docker does.
func (f *File) expandAll(command instructions.Command, v variables) error {
	if c, ok := command.(instructions.SupportsSingleWordExpansion); ok {
		if err := c.Expand(func(word string) (string, error) { return f.expand(word, v) }); err != nil {
			return err
		}
	}
	if c, ok := command.(instructions.SupportsSingleWordExpansionRaw); ok {
		raw := shell.NewLex('\\')
		raw.SkipProcessQuotes = true
		return c.ExpandRaw(func(heredoc string) (string, error) { return f.expandWith(raw, heredoc, v) })
	}
	return nil
}

// declare follows an ARG.
func (f *File) declare(v variables, c *instructions.ArgCommand) (err error) {
	for _, arg := range c.Args {
		value, known := f.Args[arg.Key]
		switch {
		case known:
		case arg.Value != nil:
			if value, err = f.expand(*arg.Value, v); err != nil {
				return err
			}
			known = true
		default:
			value, known = f.globals[arg.Key]
		}
		if known {
			v[arg.Key] = value
		}
	}
	return nil
}
