package main

import (
	"fmt"
	"slices"
)

// A figure is the readings of a measure and of its baseline.
type figure struct {
	values, baselines []float64
	// allowance adds to the target.
	allowance float64
}

// A spread is the least and the greatest of some readings.
type spread [2]float64

// A result is an item of bench.json. Its value and baseline are medians.
type result struct {
	Name           string  `json:"name"`
	Unit           string  `json:"unit"`
	Value          float64 `json:"value"`
	Baseline       float64 `json:"baseline"`
	Samples        int     `json:"samples"`
	Spread         spread  `json:"spread"`
	BaselineSpread spread  `json:"baseline_spread"`
	// Only one of these is set, if either is.
	AtMost  float64 `json:"at_most,omitempty"`
	AtLeast float64 `json:"at_least,omitempty"`
	Driver  string  `json:"driver"`
}

func median(readings []float64) float64 {
	sorted := slices.Sorted(slices.Values(readings))
	return (sorted[(len(sorted)-1)/2] + sorted[len(sorted)/2]) / 2
}

func spreadOf(readings []float64) spread { return spread{slices.Min(readings), slices.Max(readings)} }

func resultOf(m measure, f figure, driver string) result {
	r := result{
		Name: m.name, Unit: m.unit, Value: median(f.values), Baseline: median(f.baselines), Samples: len(f.values),
		Spread: spreadOf(f.values), BaselineSpread: spreadOf(f.baselines), Driver: driver,
	}
	if t := m.target; t != nil && t.atLeast {
		r.AtLeast = t.times * r.Baseline
	} else if t != nil {
		r.AtMost = t.times*r.Baseline + t.plus + f.allowance
	}
	return r
}

func (r result) met() bool { return r.Value >= r.AtLeast && (r.AtMost == 0 || r.Value <= r.AtMost) }

func (r result) String() string {
	text := fmt.Sprintf("%-24s %9.5g %-6s (%.5g to %.5g, of %d)  baseline %.5g (%.5g to %.5g)  %.2f times",
		r.Name, r.Value, r.Unit, r.Spread[0], r.Spread[1], r.Samples, r.Baseline, r.BaselineSpread[0], r.BaselineSpread[1], r.Value/r.Baseline)
	if limit := r.AtMost + r.AtLeast; limit != 0 {
		text += fmt.Sprintf("  %s %.5g", map[bool]string{true: "meets", false: "MISSES"}[r.met()], limit)
	}
	return text
}
