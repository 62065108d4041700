package e2b

import (
	"bytes"
	"encoding/base64"
	"encoding/json"
	"io"
	"maps"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/kilnvm/kiln/node/internal/httpapi/jsonbound"
)

// decode reads a JSON body, which may be absent, and leaves it to be read again. A newer
// SDK may send a field that T lacks. That is refused unless it is empty, so that no option
// is ignored in silence and no new default breaks every call.
func decode[T any](c *call) (value T, _ error) {
	connection := http.NewResponseController(c.w)
	_ = connection.SetReadDeadline(time.Now().Add(time.Minute))
	content, err := io.ReadAll(io.LimitReader(c.Body, jsonbound.MaxBytes+1))
	if err != nil {
		return value, invalid("read the request: %v", err)
	} else if err := jsonbound.Check(content); err != nil {
		return value, err
	}
	_ = connection.SetReadDeadline(time.Time{})
	c.Body = io.NopCloser(bytes.NewReader(content))
	if content = bytes.TrimSpace(bytes.TrimPrefix(content, []byte("\ufeff"))); len(content) == 0 {
		return value, nil
	}
	var tree any
	if err := json.Unmarshal(content, &value); err != nil || json.Unmarshal(content, &tree) != nil {
		return value, invalid("read the request: %.300v", err)
	}
	prune(tree)
	content, _ = json.Marshal(tree)
	strict := json.NewDecoder(bytes.NewReader(content))
	strict.DisallowUnknownFields()
	if err := strict.Decode(new(T)); err != nil {
		return value, unsupported("the option"+strings.TrimPrefix(err.Error()[:min(len(err.Error()), 200)], "json: unknown field"), "leave it out")
	}
	return value, nil
}

// withBody gives a handler the request's decoded body.
func withBody[T any](do func(*call, T) (any, error)) func(*call) (any, error) {
	return func(c *call) (any, error) {
		asked, err := decode[T](c)
		if err != nil {
			return nil, err
		}
		return do(c, asked)
	}
}

// prune drops the fields that are empty, and reports whether value then is.
func prune(value any) (empty bool) {
	switch v := value.(type) {
	case map[string]any:
		maps.DeleteFunc(v, func(_ string, field any) bool { return prune(field) })
		return len(v) == 0
	case []any:
		for _, element := range v {
			prune(element)
		}
		return len(v) == 0
	}
	return value == nil || value == false || value == "" || value == 0.0
}

// number reads a query parameter that is not negative.
func (c *call) number(name string, absent int64) (int64, error) {
	text := c.URL.Query().Get(name)
	if text == "" {
		return absent, nil
	}
	n, err := strconv.ParseInt(text, 10, 64)
	if err != nil || n < 0 {
		return 0, invalid("%s: %.40q is not a whole number", name, text)
	}
	return n, nil
}

const maxPage = 100

// page sorts items by their keys and shows up to maxLimit of them. Its token is a key, so
// deletions between pages make it skip nothing.
func page[T any](c *call, maxLimit int64, items []T, descending bool, key func(T) string, show func(T) object) (any, error) {
	limit, err := c.number("limit", maxLimit)
	if err != nil || limit < 1 || limit > maxLimit {
		return nil, invalid("limit is from 1 to %d", maxLimit)
	}
	from, err := base64.RawURLEncoding.DecodeString(c.URL.Query().Get("nextToken"))
	if err != nil {
		return nil, invalid("nextToken is not one that a listing gave")
	}
	order := strings.Compare
	if descending {
		order = func(a, b string) int { return strings.Compare(b, a) }
	}
	byKey := map[string]T{}
	for _, item := range items {
		if k := key(item); len(from) == 0 || order(k, string(from)) >= 0 {
			byKey[k] = item
		}
	}
	shown := []object{}
	for _, k := range slices.SortedFunc(maps.Keys(byKey), order) {
		if len(shown) == int(limit) {
			c.w.Header().Set("X-Next-Token", base64.RawURLEncoding.EncodeToString([]byte(k)))
			break
		}
		shown = append(shown, show(byKey[k]))
	}
	return shown, nil
}

// timeKey sorts as its time does.
func timeKey(t time.Time, id string) string {
	return t.UTC().Format("20060102150405.000000000") + id
}

// orEmpty keeps a nil map from becoming null, which Python's SDK cannot read.
func orEmpty(m map[string]string) map[string]string {
	if m == nil {
		return map[string]string{}
	}
	return m
}
