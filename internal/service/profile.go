package service

import (
	"errors"
	"log/slog"
	"os"
	"runtime/pprof"
)

// With ProfileVariable set in its environment, a service profiles its whole run into two files in its
// directory. They hold function names and counts, and none of its data.
const (
	ProfileVariable  = "FIREBREAK_PROFILE"
	CPUProfileFile   = "cpu.pprof"
	AllocProfileFile = "allocs.pprof"
)

func startProfile() (stop func(), err error) {
	if os.Getenv(ProfileVariable) == "" {
		return func() {}, nil
	}
	cpu, err := os.Create(CPUProfileFile)
	if err != nil {
		return nil, err
	}
	if err := pprof.StartCPUProfile(cpu); err != nil {
		return nil, errors.Join(err, cpu.Close())
	}
	return func() {
		pprof.StopCPUProfile()
		allocs, err := os.Create(AllocProfileFile)
		if err == nil {
			err = errors.Join(pprof.Lookup("allocs").WriteTo(allocs, 0), allocs.Close())
		}
		if err = errors.Join(err, cpu.Close()); err != nil {
			slog.Warn("cannot write a profile", "error", err)
		}
	}, nil
}
