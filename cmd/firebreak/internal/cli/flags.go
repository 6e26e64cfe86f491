package cli

import (
	"errors"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/firebreak-dev/firebreak/internal/engagement"
)

// longestDuration is that of a TTL or a timeout.
const longestDuration = 30 * 24 * time.Hour

// A durationFlag is nil until it is set.
type durationFlag struct{ to **durationpb.Duration }

func (durationFlag) Type() string   { return "duration" }
func (durationFlag) String() string { return "" }

func (f durationFlag) Set(text string) error {
	d, err := engagement.ParseDuration(text)
	if err != nil || d <= 0 || d > longestDuration {
		return errors.New("expected a duration of up to 30 days, such as 90s, 15m or 2d")
	}
	*f.to = durationpb.New(d)
	return nil
}

// A pairsFlag takes one KEY=VALUE each time, so a value may hold commas.
type pairsFlag map[string]string

func (pairsFlag) Type() string   { return "KEY=VALUE" }
func (pairsFlag) String() string { return "" }

func (f pairsFlag) Set(text string) error {
	key, value, ok := strings.Cut(text, "=")
	if !ok || key == "" {
		return errors.New("expected KEY=VALUE")
	}
	f[key] = value
	return nil
}

// A sizeFlag is in MiB.
type sizeFlag struct{ to *uint32 }

func (sizeFlag) Type() string   { return "size" }
func (sizeFlag) String() string { return "" }

func (f sizeFlag) Set(text string) error {
	digits := strings.TrimRight(text, "MGmgiIbB ")
	unit, known := map[string]uint64{"m": 1, "mib": 1, "g": 1024, "gib": 1024}[strings.ToLower(strings.TrimSpace(text[len(digits):]))]
	n, err := strconv.ParseUint(digits, 10, 21)
	if err != nil || !known || n == 0 {
		return errors.New("expected a size such as 512MiB or 4GiB")
	}
	*f.to = uint32(n * unit)
	return nil
}

// needEngagement gives each of a group's commands a required --engagement, with usage as its help.
func needEngagement(group *cobra.Command, to *string, usage string) {
	for _, cmd := range group.Commands() {
		cmd.Flags().StringVarP(to, "engagement", "e", "", usage)
		required(cmd, "engagement")
	}
}

func required(cmd *cobra.Command, flag string) { _ = cmd.MarkFlagRequired(flag) }
