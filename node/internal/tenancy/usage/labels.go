package usage

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"

	"github.com/kilnvm/kiln/node/internal/state"
)

// Amounts are in the clear, for billing. Labels are a tenant's own words, so they reach the
// store only under its key.

// A secret is JSON under a tenant's key. Key is empty if the tenant has none.
type secret struct {
	Key     string `json:"key,omitempty"`
	Content []byte `json:"content"`
}

// A storedBatch has the labels of its spans apart from them, in their order.
type storedBatch struct {
	state.Batch
	Labels *secret `json:"labels,omitempty"`
}

// isGone reports that a tenant is deleted, and so must not be given a key anew.
func (l *Ledger) isGone(tenant string) bool {
	record, err := l.db.Tenant(tenant)
	return err == nil && (record == nil || record.Deleting)
}

// hide returns a secret that opens only in the named object, or nil for a deleted tenant.
func (l *Ledger) hide(ctx context.Context, tenant, object string, value any) (*secret, error) {
	content, err := json.Marshal(value)
	if err != nil || l.isGone(tenant) {
		return nil, err
	}
	if !l.keys.Has(tenant) {
		return &secret{Content: content}, nil
	}
	key, err := l.keys.Current(ctx, tenant)
	if err != nil {
		return nil, err
	}
	return &secret{key.ID(), key.Seal(nil, object, nil, content)}, nil
}

// reveal leaves value alone if there is no secret, or its tenant is deleted.
func (l *Ledger) reveal(ctx context.Context, tenant, object string, s *secret, value any) error {
	if s == nil || l.isGone(tenant) {
		return nil
	}
	content := s.Content
	if s.Key != "" {
		key, err := l.keys.Find(ctx, tenant, s.Key)
		if err == nil {
			content, err = key.Open(object, nil, content)
		}
		if err != nil {
			return fmt.Errorf("the labels in %s: %w", object, err)
		}
	}
	return json.Unmarshal(content, value)
}

// toStore never holds a bill back for a key, which may be revoked for good.
func (l *Ledger) toStore(ctx context.Context, batch state.Batch) (storedBatch, error) {
	stored, tenant := storedBatch{Batch: batch}, batch.Spans[0].Tenant
	if !slices.ContainsFunc(batch.Spans, func(span state.Span) bool { return len(span.Labels) > 0 }) {
		return stored, nil
	}
	stored.Spans = slices.Clone(batch.Spans)
	labels := make([]map[string]string, len(batch.Spans))
	for i := range labels {
		labels[i], stored.Spans[i].Labels = batch.Spans[i].Labels, nil
	}
	var err error
	if stored.Labels, err = l.hide(ctx, tenant, objectKey(batch), labels); err != nil && ctx.Err() == nil {
		l.log.Warn("usage goes to the store without its labels", "tenant", tenant, "error", err)
	}
	return stored, ctx.Err()
}

// putLabelsBack undoes toStore.
func (l *Ledger) putLabelsBack(ctx context.Context, object string, stored *storedBatch) error {
	var labels []map[string]string
	err := l.reveal(ctx, tenantOf(object), object, stored.Labels, &labels)
	for i := range min(len(labels), len(stored.Spans)) {
		stored.Spans[i].Labels = labels[i]
	}
	return err
}
