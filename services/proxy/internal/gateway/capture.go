package gateway

import (
	"context"
	"encoding/binary"
	"errors"
	"slices"
	"sync"
	"time"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/spool"
	"github.com/firebreak-dev/firebreak/services/proxy/internal/packet"
)

// captureBytes is about the most that one event holds.
const captureBytes = 256 << 10

// The blocks of pcapng that are used.
const (
	blockSection   = 0x0a0d0d0a
	blockInterface = 1
	blockPacket    = 6
	blockSecrets   = 10

	byteOrderMagic = 0x1a2b3c4d
	linkEthernet   = 1
	secretsKeyLog  = 0x544c534b
)

// A capture puts a guest's frames in the evidence, each event being a whole pcapng section. It is taken
// on the guest's side of the proxy, where no stored secret is. Its methods do nothing on nil.
type capture struct {
	ctx      context.Context //nolint:containedctx // That of its gateway.
	recorder *Recorder

	mu      sync.Mutex
	section []byte
}

func newCapture(ctx context.Context, recorder *Recorder) *capture {
	return &capture{ctx: ctx, recorder: recorder}
}

// add takes a frame in parts, the first of which starts with its offload header.
func (c *capture) add(parts ...[]byte) {
	if c != nil {
		data, now := slices.Concat(parts...)[offloadSize:], uint64(time.Now().UnixMicro())
		c.append(blockPacket, data, 0, uint32(now>>32), uint32(now), uint32(len(data)), uint32(len(data)))
	}
}

// Write takes lines of a TLS key log, by which a reader can see inside the guest's TLS.
func (c *capture) Write(lines []byte) (int, error) {
	c.append(blockSecrets, lines, secretsKeyLog, uint32(len(lines)))
	return len(lines), nil
}

func (c *capture) append(kind uint32, data []byte, words ...uint32) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.section == nil {
		const version, unknownLength = 1, 1<<32 - 1
		c.section = appendBlock(nil, blockSection, nil, byteOrderMagic, version, unknownLength, unknownLength)
		c.section = appendBlock(c.section, blockInterface, nil, linkEthernet, 0)
		time.AfterFunc(summaryDelay, c.flush)
	}
	if c.section = appendBlock(c.section, kind, data, words...); len(c.section) >= captureBytes {
		c.emit()
	}
}

func appendBlock(section []byte, kind uint32, data []byte, words ...uint32) []byte {
	padding := -len(data) & 3
	length := uint32(12 + 4*len(words) + len(data) + padding)
	section, _ = binary.Append(section, binary.LittleEndian, append([]uint32{kind, length}, words...))
	section = append(append(section, data...), make([]byte, padding)...)
	return binary.LittleEndian.AppendUint32(section, length)
}

func (c *capture) flush() {
	if c != nil {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.emit()
	}
}

// emit needs the lock. While it waits for room the guest's link stands still, so no frame is missed.
func (c *capture) emit() {
	if c.section != nil {
		who := c.recorder.who
		c.recorder.log.AppendPaced(c.ctx, &firebreakv1.Event{
			Kind: "capture", Sandbox: who.GetSandbox(), Branch: who.GetBranch(), Bodies: []*firebreakv1.Body{spool.BodyOf("packets", c.section, len(c.section))},
		})
		c.section = nil
	}
}

const maxLateReplies = 1024

var errLateReplies = errors.New("its reply came while the capture was waiting for room")

// deliverSoon is deliver for the pinger, which all guests share, and so must not wait for a capture.
func (g *Gateway) deliverSoon(f *flow, reply packet.IP, size int) {
	if g.lateReplies == nil {
		g.deliver(f, reply, size)
		return
	}
	reply = reply.Clone()
	select {
	case g.lateReplies <- func() { g.deliver(f, reply, size) }:
	default:
		g.recordShed(f.attempt, errLateReplies)
	}
}

func (g *Gateway) deliverLate() {
	for {
		select {
		case deliver := <-g.lateReplies:
			deliver()
		case <-g.ctx.Done():
			return
		}
	}
}
