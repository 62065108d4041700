// Package undo keeps the reversal of each step of an operation beside the step.
package undo

// Stack holds reversals. The zero value is empty and ready:
//
//	var u undo.Stack
//	defer u.Run()
//	… u.Push(func() { … }) after each step …
//	u.Keep()
type Stack struct{ steps []func() }

// Push adds the reversal of the step that was just taken.
func (s *Stack) Push(step func()) { s.steps = append(s.steps, step) }

// Keep forgets the reversals, because the operation succeeded.
func (s *Stack) Keep() { s.steps = nil }

// Run reverses the steps, last first.
func (s *Stack) Run() {
	for i := len(s.steps) - 1; i >= 0; i-- {
		s.steps[i]()
	}
	s.steps = nil
}
