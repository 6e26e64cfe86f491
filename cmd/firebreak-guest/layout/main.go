// Command layout prints what the guest agent must know of a kernel's structures. It runs when the
// image is built, since an emulated guest would be slow to find that out at every boot.
package main

import (
	"debug/elf"
	"encoding/json"
	"errors"
	"fmt"
	"log"
	"os"
	"strings"

	"github.com/cilium/ebpf/btf"

	"github.com/firebreak-dev/firebreak/cmd/firebreak-guest/internal/witness"
)

func main() {
	log.SetFlags(0)
	if len(os.Args) != 2 {
		log.Fatal("usage: layout VMLINUX")
	}
	layout, err := read(os.Args[1])
	if err == nil {
		err = json.NewEncoder(os.Stdout).Encode(layout)
	}
	if err != nil {
		log.Fatalf("%s: %v", os.Args[1], err)
	}
}

func read(path string) (witness.Layout, error) {
	kernel, err := elf.Open(path)
	if err != nil {
		return nil, err
	}
	defer kernel.Close()
	section := kernel.Section(".BTF")
	if section == nil {
		return nil, errors.New("the kernel was built without CONFIG_DEBUG_INFO_BTF")
	}
	types, err := btf.LoadSpecFromReader(section)
	if err != nil {
		return nil, err
	}
	layout := witness.Layout{}
	for _, field := range witness.Fields {
		name, member, _ := strings.Cut(field, ".")
		var outer *btf.Struct
		if err := types.TypeByName(name, &outer); err != nil {
			return nil, err
		}
		offset, found := find(outer.Members, member)
		if !found {
			return nil, fmt.Errorf("the kernel has no %s", field)
		}
		layout[field] = int32(offset.Bytes())
	}
	return layout, nil
}

// find looks inside anonymous structures too.
func find(members []btf.Member, name string) (btf.Bits, bool) {
	for _, member := range members {
		if member.Name == name {
			return member.Offset, true
		}
		if inner, ok := member.Type.(*btf.Struct); ok && member.Name == "" {
			if offset, found := find(inner.Members, name); found {
				return member.Offset + offset, true
			}
		}
	}
	return 0, false
}
