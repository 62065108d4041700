// Package api is Kiln's HTTP API: the types that cross the wire, the error codes,
// and a client.
//
// Sizes are in bytes and durations in seconds. A reader must accept fields,
// states and codes that it does not know, because later releases add them. The
// OpenAPI document, openapi.json, is generated from these types, and every node
// serves its own at /openapi.json.
package api

// IdempotencyKeyHeader makes a create, fork or exec safe to repeat.
const IdempotencyKeyHeader = "Idempotency-Key"

// Media types of the API's bodies, beside plain JSON.
const (
	// MediaProblem is an Error.
	MediaProblem = "application/problem+json"
	// MediaStream is one JSON value on each line. Blank lines keep it alive.
	MediaStream = "application/x-ndjson"
)
