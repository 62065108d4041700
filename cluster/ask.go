package cluster

import (
	"context"
	"encoding/binary"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/hashicorp/memberlist"
)

// patience is how long a placement waits for its candidates' figures.
const patience = 25 * time.Millisecond

// The first byte of a message between nodes. Others are ignored.
const (
	kindQuestion = 1 + iota // a note with no card
	kindAnswer              // a note
	kindRoster              // JSON
	kindMissed              // nothing; the sender lacks the receiver's card
)

// A cardMessage is a question for a node's card, or the answer.
type cardMessage struct {
	serial uint64
	from   string
	card   []byte
}

func (n cardMessage) encode(kind byte) []byte {
	return slices.Concat(binary.BigEndian.AppendUint64([]byte{kind}, n.serial), []byte{byte(len(n.from))}, []byte(n.from), n.card)
}

// decodeCardMessage takes what follows the kind.
func decodeCardMessage(wire []byte) (n cardMessage, ok bool) {
	if len(wire) < 9 || len(wire) < 9+int(wire[8]) {
		return n, false
	}
	end := 9 + int(wire[8])
	return cardMessage{binary.BigEndian.Uint64(wire), string(wire[9:end]), wire[end:]}, true
}

// ask refreshes the figures of some members, as far as they answer in time.
func (c *Cluster) ask(ctx context.Context, ids []string) {
	var silent []string
	question, answers := cardMessage{serial: rand.Uint64(), from: c.config.ID}, make(chan string, len(ids))
	c.questions.Store(question.serial, answers)
	defer c.questions.Delete(question.serial)
	for _, id := range ids {
		if id != c.config.ID {
			silent = append(silent, id)
			c.send(id, question.encode(kindQuestion))
		}
	}
	if len(silent) < len(ids) {
		c.measure()
	}
	ctx, cancel := context.WithTimeout(ctx, c.timing.patience)
	defer cancel()
	for len(silent) > 0 {
		select {
		case from := <-answers:
			silent = slices.DeleteFunc(silent, func(id string) bool { return id == from })
		case <-ctx.Done():
			return
		}
	}
}

// answer replies to questions. It runs apart from memberlist, which must not wait for a
// measurement, and one measurement serves all who are waiting.
func (c *Cluster) answer(ctx context.Context) {
	for {
		select {
		case <-ctx.Done():
			return
		case first := <-c.asked:
			questions := []cardMessage{first}
			for range len(c.asked) {
				questions = append(questions, <-c.asked)
			}
			card := c.measure()
			for _, question := range questions {
				c.send(question.from, cardMessage{question.serial, c.config.ID, card}.encode(kindAnswer))
			}
		}
	}
}

func (c *Cluster) receive(kind byte, n cardMessage) {
	if kind == kindQuestion {
		trySend(c.asked, n)
		return
	}
	c.view.answered(n.from, n.card)
	if answers, ok := c.questions.Load(n.serial); ok {
		trySend(answers.(chan string), n.from)
	}
}

// trySend drops what there is no room for.
func trySend[T any](to chan<- T, value T) {
	select {
	case to <- value:
	default:
	}
}

func (c *Cluster) send(id string, message []byte) {
	if m, ok := c.view.member(id); ok {
		_ = c.list.SendToAddress(memberlist.Address{Addr: m.Address, Name: id}, message) // a loss shows as silence
	}
}
