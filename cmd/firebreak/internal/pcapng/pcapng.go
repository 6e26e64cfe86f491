// Package pcapng joins the captures in an engagement's evidence into one file.
//
// Each "capture" event has a whole section with one interface. Every guest has the same addresses, so
// the file has one section, with an interface for each sandbox that is named after it.
package pcapng

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"iter"
	"slices"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
)

// Block types, and other numbers of the format.
const (
	sectionBlock    = 0x0a0d0d0a
	interfaceBlock  = 1
	statisticsBlock = 5
	packetBlock     = 6
	secretsBlock    = 10

	byteOrderMagic = 0x1a2b3c4d
	nameOption     = 2
	// framing is a block's type and its length, which it has twice.
	framing = 12
	// interfaceFields come before an interface's options.
	interfaceFields = 8
)

var (
	order      = binary.LittleEndian
	errDamaged = errors.New("it is not a whole little-endian pcapng section")
)

// Write streams the file, and returns how many packets it has.
func Write(w io.Writer, events func(kind string, after uint64) iter.Seq2[*firebreakv1.Event, error]) (uint64, error) {
	f, removed := &file{interfaces: map[string]uint32{}}, false
	for e, err := range events("capture", 0) {
		if err != nil {
			return 0, err
		}
		for _, body := range e.GetBodies() {
			if body.GetName() != "packets" {
				continue
			}
			if body.GetRemoved() {
				removed = true
				continue
			}
			blocks, err := f.adopt(e.GetSandbox(), body.GetData())
			if err != nil {
				return 0, fmt.Errorf("the capture in event %d: %w", e.GetId(), err)
			}
			if _, err := w.Write(blocks); err != nil {
				return 0, err
			}
		}
	}
	if f.packets == 0 && removed {
		return 0, errors.New("all the packets that were captured have been redacted, or have expired")
	} else if f.packets == 0 {
		return 0, errors.New("no packets were captured; only a sandbox that is created or forked with --capture has any")
	}
	return f.packets, nil
}

type file struct {
	begun      bool
	interfaces map[string]uint32 // By sandbox.
	packets    uint64
}

// adopt returns the blocks that a section adds to the file.
func (f *file) adopt(sandbox string, section []byte) (out []byte, err error) {
	if len(section) < framing || order.Uint32(section) != sectionBlock || order.Uint32(section[8:]) != byteOrderMagic {
		return nil, errDamaged
	}
	for len(section) > 0 {
		if len(section) < framing {
			return nil, errDamaged
		}
		kind, length := order.Uint32(section), uint64(order.Uint32(section[4:]))
		if length < framing+interfaceFields || length%4 != 0 || length > uint64(len(section)) {
			return nil, errDamaged
		}
		content := section[8 : length-4]
		section = section[length:]
		number, known := f.interfaces[sandbox]
		switch {
		case kind == sectionBlock && !f.begun:
			// Version 1.0, of a length that is not given.
			f.begun, out = true, appendBlock(out, kind, order.AppendUint64(order.AppendUint32(content[:4:4], 1), 1<<64-1))
		case kind == interfaceBlock && !known:
			f.interfaces[sandbox], out = uint32(len(f.interfaces)), appendBlock(out, kind, named(content, sandbox))
		case kind == secretsBlock:
			out = appendBlock(out, kind, content)
		case kind == packetBlock || kind == statisticsBlock:
			if !known {
				return nil, errDamaged
			}
			if out = appendBlock(out, kind, order.AppendUint32(nil, number), content[4:]); kind == packetBlock {
				f.packets++
			}
		}
	}
	return out, nil
}

func appendBlock(out []byte, kind uint32, parts ...[]byte) []byte {
	content := slices.Concat(parts...)
	length := uint32(framing + len(content))
	return order.AppendUint32(append(order.AppendUint32(order.AppendUint32(out, kind), length), content...), length)
}

func padded(length int) int { return (length + 3) &^ 3 }

// named gives an interface a name, and keeps its other options, such as the unit of its times.
func named(content []byte, name string) []byte {
	out := order.AppendUint16(order.AppendUint16(slices.Clone(content[:interfaceFields]), nameOption), uint16(len(name)))
	out = append(append(out, name...), make([]byte, padded(len(name))-len(name))...)
	for options := content[interfaceFields:]; len(options) >= 4 && order.Uint16(options) != 0; {
		length := min(4+padded(int(order.Uint16(options[2:]))), len(options))
		if order.Uint16(options) != nameOption {
			out = append(out, options[:length]...)
		}
		options = options[length:]
	}
	return append(out, 0, 0, 0, 0)
}
