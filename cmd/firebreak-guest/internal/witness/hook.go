package witness

import (
	"errors"
	"os"
	"slices"
	"sync/atomic"
	"unsafe"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"github.com/cilium/ebpf/link"
	"golang.org/x/sys/unix"

	"github.com/firebreak-dev/firebreak/internal/execs"
)

// The hook is a BPF program on the tracepoint sched_process_exec. It copies the arguments before the
// new program has run at all, and costs no other system call anything. Audit would slow every one, and
// has a single owner, which a workload's own auditd would take.

// The offsets in a record. After its header come the path, with a zero byte, and then the arguments.
const (
	atTime     = 0
	atCgroup   = 8
	atPID      = 16
	atParent   = 20
	atUID      = 24
	atArgvSize = 28
	atPathSize = 32
	headerSize = 36
	maxRecord  = headerSize + execs.MaxPath + execs.MaxArgv
)

const (
	ringSize = 1 << 20
	// commandDepth is that of a command's cgroup: the root, the workload, the command.
	commandDepth = 2
)

// instructions builds each record in scratch and copies it to records, or else counts it in dropped.
func instructions(layout Layout, scratch, records, dropped *ebpf.Map) asm.Instructions {
	const (
		args, record, pathSize, argvSize = asm.R6, asm.R7, asm.R8, asm.R9
		// On the stack.
		key, word, memory, start = -4, -16, -24, -32
		// Among the tracepoint's arguments.
		task, binprm = 0, 16
	)
	// read follows the pointer at from+at, and copies one of its fields to to+into.
	read := func(to asm.Register, into, size int32, from asm.Register, at int16, field string) asm.Instructions {
		return asm.Instructions{
			asm.Mov.Reg(asm.R1, to), asm.Add.Imm(asm.R1, into),
			asm.Mov.Imm(asm.R2, size),
			asm.LoadMem(asm.R3, from, at, asm.DWord), asm.Add.Imm(asm.R3, layout[field]),
			asm.FnProbeReadKernel.Call(),
		}
	}
	return slices.Concat(
		asm.Instructions{
			asm.Mov.Reg(args, asm.R1),
			asm.StoreImm(asm.RFP, key, 0, asm.Word),
			asm.LoadMapPtr(asm.R1, scratch.FD()),
			asm.Mov.Reg(asm.R2, asm.RFP), asm.Add.Imm(asm.R2, key),
			asm.FnMapLookupElem.Call(),
			asm.JEq.Imm(asm.R0, 0, "drop"),
			asm.Mov.Reg(record, asm.R0),

			asm.FnKtimeGetNs.Call(), asm.StoreMem(record, atTime, asm.R0, asm.DWord),
			asm.Mov.Imm(asm.R1, commandDepth), asm.FnGetCurrentAncestorCgroupId.Call(), asm.StoreMem(record, atCgroup, asm.R0, asm.DWord),
			asm.FnGetCurrentPidTgid.Call(), asm.RSh.Imm(asm.R0, 32), asm.StoreMem(record, atPID, asm.R0, asm.Word),
			asm.FnGetCurrentUidGid.Call(), asm.StoreMem(record, atUID, asm.R0, asm.Word),
		},
		read(asm.RFP, word, 8, args, task, taskParent),
		read(record, atParent, 4, asm.RFP, word, taskPID),

		read(asm.RFP, word, 8, args, binprm, execPath),
		asm.Instructions{
			asm.Mov.Reg(asm.R1, record), asm.Add.Imm(asm.R1, headerSize),
			asm.Mov.Imm(asm.R2, execs.MaxPath),
			asm.LoadMem(asm.R3, asm.RFP, word, asm.DWord),
			asm.FnProbeReadKernelStr.Call(),
			asm.Mov.Reg(pathSize, asm.R0),
			asm.JLE.Imm(pathSize, execs.MaxPath, "named"),
			asm.Mov.Imm(pathSize, 0), // It was an error.
			asm.StoreMem(record, atPathSize, pathSize, asm.Word).WithSymbol("named"),
		},

		read(asm.RFP, memory, 8, args, task, taskMemory),
		read(asm.RFP, start, 8, asm.RFP, memory, argvStart),
		read(asm.RFP, word, 8, asm.RFP, memory, argvEnd),
		asm.Instructions{
			asm.LoadMem(asm.R3, asm.RFP, start, asm.DWord),
			asm.LoadMem(argvSize, asm.RFP, word, asm.DWord), asm.Sub.Reg(argvSize, asm.R3),
			asm.StoreMem(record, atArgvSize, argvSize, asm.Word),
			asm.JLE.Imm(argvSize, execs.MaxArgv, "sized"),
			asm.Mov.Imm(argvSize, execs.MaxArgv),
			asm.Mov.Reg(asm.R1, record).WithSymbol("sized"), asm.Add.Imm(asm.R1, headerSize), asm.Add.Reg(asm.R1, pathSize),
			asm.Mov.Reg(asm.R2, argvSize),
			asm.FnProbeReadUser.Call(),
			asm.JEq.Imm(asm.R0, 0, "send"),
			asm.Mov.Imm(argvSize, 0),

			asm.LoadMapPtr(asm.R1, records.FD()).WithSymbol("send"),
			asm.Mov.Reg(asm.R2, record),
			asm.Mov.Imm(asm.R3, headerSize), asm.Add.Reg(asm.R3, pathSize), asm.Add.Reg(asm.R3, argvSize),
			asm.Mov.Imm(asm.R4, 0),
			asm.FnRingbufOutput.Call(),
			asm.JEq.Imm(asm.R0, 0, "end"),

			asm.LoadMapValue(asm.R1, dropped.FD(), 0).WithSymbol("drop"),
			asm.Mov.Imm(asm.R2, 1),
			asm.StoreXAdd(asm.R1, asm.R2, asm.DWord),
			asm.Mov.Imm(asm.R0, 0).WithSymbol("end"),
			asm.Return(),
		},
	)
}

// installHook returns the ring that the hook writes to, and a file that is readable when it has. Both
// last as long as the guest.
func installHook(layout Layout) (*ring, *os.File, error) {
	scratch, err1 := ebpf.NewMap(&ebpf.MapSpec{Name: "firebreak_temp", Type: ebpf.PerCPUArray, KeySize: 4, ValueSize: maxRecord, MaxEntries: 1})
	records, err2 := ebpf.NewMap(&ebpf.MapSpec{Name: "firebreak_execs", Type: ebpf.RingBuf, MaxEntries: ringSize})
	dropped, err3 := ebpf.NewMap(&ebpf.MapSpec{Name: "firebreak_drops", Type: ebpf.Array, KeySize: 4, ValueSize: 8, MaxEntries: 1, Flags: unix.BPF_F_MMAPABLE})
	defer scratch.Close()
	defer records.Close()
	defer dropped.Close()
	if err := errors.Join(err1, err2, err3); err != nil {
		return nil, nil, err
	}
	program, err := ebpf.NewProgram(&ebpf.ProgramSpec{
		Name: "firebreak_execs", Type: ebpf.RawTracepoint, Instructions: instructions(layout, scratch, records, dropped),
		License: "Dual MIT/GPL", // Only then may it read the kernel's memory.
	})
	if err != nil {
		return nil, nil, err
	}
	defer program.Close()

	// The kernel maps the data twice in a row, so that no record wraps.
	page := os.Getpagesize()
	consumer, err1 := unix.Mmap(records.FD(), 0, page, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	producer, err2 := unix.Mmap(records.FD(), int64(page), page+2*ringSize, unix.PROT_READ, unix.MAP_SHARED)
	count, err3 := unix.Mmap(dropped.FD(), 0, page, unix.PROT_READ, unix.MAP_SHARED)
	if err := errors.Join(err1, err2, err3, dropped.Freeze(), scratch.Freeze(), unix.SetNonblock(records.FD(), true)); err != nil {
		return nil, nil, err
	}
	ready, err := unix.FcntlInt(uintptr(records.FD()), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil, nil, err
	}
	counter := func(mapped []byte) *atomic.Uint64 { return (*atomic.Uint64)(unsafe.Pointer(&mapped[0])) }
	r := &ring{consumer: counter(consumer), producer: counter(producer), dropped: counter(count), data: producer[page:]}
	r.hook, err = link.AttachRawTracepoint(link.RawTracepointOptions{Name: "sched_process_exec", Program: program})
	return r, os.NewFile(uintptr(ready), "ring"), err
}
