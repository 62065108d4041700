package fleet

import "context"

// Everywhere has this node serve a call, and returns a function that makes it on all nodes.
func Everywhere[I, O any](f *Fleet, name string, do func(context.Context, I) (O, error)) func(context.Context, I) (answers []O, unanswered []string) {
	c := call[I, O]{name, func(_ *Fleet, ctx context.Context, in I) (O, error) { return do(ctx, in) }}
	c.serve(f)
	return func(ctx context.Context, in I) (answers []O, unanswered []string) {
		ctx, cancel := promptly(ctx)
		defer cancel()
		for _, a := range gather(f.members(nil), func(node string) (O, error) { return c.on(ctx, f, node, in) }) {
			if a.err != nil {
				unanswered = append(unanswered, a.node)
			} else {
				answers = append(answers, a.value)
			}
		}
		return answers, unanswered
	}
}
